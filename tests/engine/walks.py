"""Drives grammars without a model."""

import functools
import random

import numpy as np
from core_engine.config.sampling import StructuredOutputs
from core_engine.contracts.errors import RequestError
from core_engine.engine.structured.grammar import GrammarCompiler
from llguidance.hf import from_tokenizer

from tests.tiny import EOS, VOCAB_SIZE, tiny_tokenizer

tokenizer = functools.cache(tiny_tokenizer)


@functools.cache
def compiler():
    return GrammarCompiler(tokenizer(), VOCAB_SIZE, [EOS])


def allowed(grammar):
    return np.flatnonzero(np.unpackbits(grammar.mask().view(np.uint8), bitorder="little")).tolist()


def can_write(text, **structured):
    """Whether some path through the masks spells the text and ends. A miss of a schema raises."""
    grammar, rest = compiler().compile(StructuredOutputs(**structured)), text.encode()
    while rest:
        fitting = [token_id for token_id in allowed(grammar) if token_id > EOS and rest.startswith(_bytes()[token_id])]
        if not fitting:
            return False
        grammar.accept(fitting[0])
        rest = rest.removeprefix(_bytes()[fitting[0]])
    return EOS in allowed(grammar)


def random_texts(count, **structured):
    """What seeded walks end with, and the errors of those that fail. They lean to punctuation, so that they end."""
    start, texts, errors = compiler().compile(StructuredOutputs(**structured)), [], []
    closers = {EOS, *(token_id for token_id, text in enumerate(_bytes()) if text in b'" ] } , @ . :'.split())}
    for seed in range(count):
        rng, grammar, token_ids = random.Random(seed), start.fork(), []
        try:
            while EOS not in token_ids[-1:] and len(token_ids) < 2000:
                options = allowed(grammar)
                closing = sorted(closers.intersection(options))
                token_ids.append(rng.choice(closing if closing and rng.random() < 0.3 else options))
                grammar.accept(token_ids[-1])
        except RequestError as error:
            errors.append(str(error))
        if EOS in token_ids[-1:]:
            texts.append(tokenizer().decode(token_ids, skip_special_tokens=True))
    return texts, errors


@functools.cache
def _bytes():
    tokens = from_tokenizer(tokenizer())
    return [tokens.decode_bytes([token_id]) for token_id in range(VOCAB_SIZE)]
