"""Replies with no model: the engine's own `Completion` and grammars follow tokens that a test chooses."""

import functools
import json
import random
import re
from dataclasses import replace

import numpy as np
from core_engine import SamplingParams
from core_engine.chat.events import CallEnd
from core_engine.chat.formats.description import first_named
from core_engine.chat.parser import message_of
from core_engine.chat.request import ChatRequest, ChatSettings
from core_engine.chat.turn import Chat
from core_engine.config.sampling import checked
from core_engine.engine.output.completion import Completion
from core_engine.engine.output.stop_strings import StopStrings
from core_engine.engine.output.text import Detokenizer
from core_engine.engine.request import Request
from core_engine.engine.structured.grammar import GrammarCompiler
from core_engine.engine.structured.masks import MaskWorkers
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.chat.conversations import user
from tests.engine.walks import tokenizer as tiny_tokenizer
from tests.tiny import EOS

BAR = "\N{FULLWIDTH VERTICAL LINE}"
SPECIAL = re.compile(
    rf"""<\|[\w/"]+\|?>|<\w+\|>|<{BAR}[^<>{BAR}]+{BAR}>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{{4,}}\]"""
    r"|<seed:[be]os>|\[e~\["
)
NOT_SPECIAL = re.compile(
    r"</?(?:(?:seed:|minimax:)?(?:think|tool_call|tool_response)|arg_(?:key|value)|function_calls)>|.DSML."
)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def tokenizer_for(template, markup="", *, as_tokens=True):
    """A small vocabulary, with the markers in the template and in `markup` as tokens, or else as text."""
    template = re.sub(r"strftime_now\([^)]*\)", "'today'", template)  # the date may change between two renderings
    backend = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    if as_tokens:
        backend.add_special_tokens(sorted(set(SPECIAL.findall(template + markup))))
        added = sorted(set(NOT_SPECIAL.findall(template + markup)))
        backend.add_tokens([AddedToken(token, normalized=False) for token in added])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


class Follower:
    def __init__(self, tokenizer, **settings):
        self.tokenizer, self.chat = tokenizer, Chat(tokenizer, ChatSettings(**settings))
        self._workers = MaskWorkers(GrammarCompiler(tokenizer, len(tokenizer), [EOS]), 1, lambda: None)

    def turn(self, params=None, **request):
        params = SamplingParams(**{"max_tokens": 5000} | (params or {}))
        return self.chat.prepare(ChatRequest(**{"messages": [user("Go on.")]} | request), params)

    def start(self, turn, *, held=True):
        params = checked(turn.params, len(self.tokenizer))
        if not held:
            params.plan = replace(params.plan, grammar=None)
        request = Request(
            id="",
            prompt=None,
            prompt_token_ids=turn.prompt.token_ids(),
            params=params,
            max_tokens=params.max_tokens,
            seed=0,
            vocab_size=len(self.tokenizer),
            eos_token_ids=frozenset([EOS, *params.plan.end_ids]),
            stops=StopStrings(params.stop) if params.stop else None,
            stream=True,
        )
        masks = self._workers.start(*request.grammar, "") if any(request.grammar) else None
        return Completion(request, Detokenizer(self.tokenizer), masks)

    def recite(self, turn, text, *, held=True):
        """The output after each token of the text, and EOS. It fails if a grammar would not let a model write that."""
        completion, outputs = self.start(turn, held=held), []
        for token_id in [*self.tokenizer.encode(text, add_special_tokens=False), EOS]:
            for piece in self._allowed_spelling(completion, token_id):
                completion.append(piece, None)
                outputs.append(completion.output(0))
            if completion.finish_reason:
                break
        return outputs

    def _allowed_spelling(self, completion, token_id):
        """Where text must come, a grammar allows only its usual tokens, which may end inside this one."""
        if is_allowed(completion, token_id):
            yield token_id
            return
        piece = self.tokenizer.convert_ids_to_tokens(token_id)
        written = self.tokenizer.decode(completion.token_ids)
        assert token_id not in self.tokenizer.added_tokens_decoder, f"{piece!r} may not follow {written!r}"
        for letter in self.tokenizer.convert_tokens_to_ids(list(piece)):
            assert is_allowed(completion, letter), f"{piece!r} may not follow {written!r}"
            yield letter

    def says(self, text, params=None, *, held=True, **request):
        """The reasoning, the content and the calls, which must not depend on how the output arrives."""
        turn = self.turn(params, **request)
        return read_however_cut(turn, self.recite(turn, text, held=held))


@functools.cache
def follower_of(name, reasoning="", as_tokens=True):
    """For a format's name, with a template that shows none."""
    markup = repr(first_named("calls", name)) + repr(first_named("reasoning", reasoning or "qwen3"))
    tokenizer = tokenizer_for(PLAIN, markup, as_tokens=as_tokens)
    return Follower(tokenizer, tool_call_parser=name, reasoning_parser=reasoning or None)


def function(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters or {}, **fields}}


def is_allowed(completion, token_id):
    mask = completion.allowed()
    return mask is None or bool(mask[token_id // 32] >> token_id % 32 & 1)


def allowed_ids(completion):
    return np.flatnonzero(np.unpackbits(completion.allowed().view(np.uint8), bitorder="little"))


def read(turn, outputs):
    """A call that is not whole has its text for arguments."""
    parser = turn.parser()
    events = [event for output in outputs for event in parser.feed(output)]
    message, ends = message_of(events), [event for event in events if isinstance(event, CallEnd)]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [
        (one["name"], json.loads(one["arguments"]) if end.complete else one["arguments"])
        for one, end in zip(functions, ends, strict=True)
    ]
    return message.get("reasoning", ""), message["content"], calls


def read_however_cut(turn, outputs):
    last, rng = outputs[-1], random.Random(0)
    letters = [replace(last, text=last.text[:end], finish_reason=None) for end in range(len(last.text))]
    some = [[one for one in letters if rng.random() < share] + [last] for share in (1, 0.3, 0.1, 0.02)]
    whole = read(turn, [last])
    for cutting in (outputs, *some):
        assert read(turn, cutting) == whole
    return whole
