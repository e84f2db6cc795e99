"""Structured output: which tokens a JSON schema, regex, choice or grammar allows next."""

from __future__ import annotations

import functools
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from core_engine.contracts.errors import RequestError
from core_engine.contracts.step import IntArray
from core_engine.engine.structured.lane import Lane

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from core_engine.chat.constraints.calls import ReplyGrammar
    from core_engine.config.sampling import StructuredOutputs
    from core_engine.engine.structured.lark import Lark

MAX_GRAMMAR_CHARACTERS = 250_000
MAX_REPLY_GRAMMAR_CHARACTERS = 2_000_000
STACK_BYTES_PER_CHARACTER = 2048
GRAMMARS_KEPT = 16
TRIAL_SECONDS = 10
# Recursive GBNF is parsed a character at a time, which takes more of the parser than lexemes do.
_GBNF_LIMITS = {"step_max_items": 5_000_000, "max_items_in_row": 20_000}
# Each of hundreds of tools may begin where a call does.
_REPLY_LIMITS = {"step_max_items": 500_000, "max_items_in_row": 20_000}


@dataclass(frozen=True)
class _Vocabulary:
    tokens: LLTokenizer
    eos: IntArray
    text_or_eos: IntArray


class Grammar:
    """One sequence's place in a grammar. Use it from one thread at a time."""

    def __init__(self, matcher: LLMatcher, lark: Lark, vocabulary: _Vocabulary, lane: Lane) -> None:
        self._matcher = matcher
        self._lane = lane
        self._lark = lark
        self._vocabulary = vocabulary
        self._allowed = vocabulary.text_or_eos
        if lark.marker_ids:
            self._allowed = self._allowed | mask_of(lark.marker_ids, len(vocabulary.eos))
        self._unread: list[int] = []

    def fork(self) -> Grammar:
        twin = copy(self)
        twin._matcher, twin._unread = self._matcher.deep_copy(), list(self._unread)
        return twin

    def accept(self, token_id: int) -> None:
        """Costs nothing: the token is parsed by the next `mask`, so a slow grammar never holds up the caller."""
        self._unread.append(token_id)

    def read(self, pieces: Iterable[str | int]) -> None:
        """Text and tokens that were written before the grammar took over."""
        tokenize = self._vocabulary.tokens.greedy_tokenize
        self._unread += [id for piece in pieces for id in ([piece] if isinstance(piece, int) else tokenize(piece))]

    def mask(self) -> IntArray:
        """The tokens that may come next, as in `Draw.allowed`. EOS is one only if the text is whole and valid."""
        matcher, vocabulary = self._matcher, self._vocabulary
        unread, self._unread = self._unread, []
        with self._lane.turn():
            matcher.consume_tokens(unread)
            mask = np.frombuffer(matcher.compute_bitmask(), dtype=np.int32)[: len(vocabulary.eos)].copy()
        if matcher.is_error():
            raise RequestError(f"the structured output cannot be continued: {matcher.get_error()}")
        mask = self._respelt(mask)
        if not self._lark.names_tokens:  # Lark's `~` lets special tokens through
            mask &= self._allowed
        miss = None
        if (mask & vocabulary.eos).any():
            # An EOS may also be a token of ordinary text, or one that the grammar asks for.
            whole = matcher.is_accepting()
            if (miss := self._miss()) or not (whole or self._lark.names_tokens):
                mask &= ~vocabulary.eos
        if mask.any():
            return mask
        if miss:
            raise RequestError(
                f"the output does not fit its JSON schema: {miss}. This cannot be enforced while the text is written; "
                "ask for it in the prompt, or sample again"
            )
        raise RequestError("the structured output cannot be continued: no token of this model fits the grammar")

    def ends_with(self, token_ids: list[int], rest: bytes) -> bool:
        """Whether the text is whole and valid after these tokens and bytes."""
        last = self._vocabulary.tokens.greedy_tokenize(rest.decode(errors="ignore"))
        return self._matcher.consume_tokens([*token_ids, *last]) and self._matcher.is_accepting() and not self._miss()

    def spelling(self, token_id: int, *, skip_special: bool) -> bytes:
        tokens = self._vocabulary.tokens
        return b"" if skip_special and tokens.is_special_token(token_id) else tokens.decode_bytes([token_id])

    def _respelt(self, mask: IntArray) -> IntArray:
        """Text that must come is tokenized ahead, and the tokenizer may normalize it or find a special token in it."""
        words = np.flatnonzero(mask)
        if len(words) != 1 or self._matcher.is_stopped():
            return mask
        token_id = 32 * int(words[0]) + (int(mask[words[0]]) & 0xFFFFFFFF).bit_length() - 1
        tokens, certain = self._vocabulary.tokens, self._matcher.compute_ff_bytes()
        special = tokens.is_special_token(token_id)
        if not certain or certain[0] == 0xFF or (not special and certain.startswith(tokens.decode_bytes([token_id]))):
            return mask
        first = tokens.greedy_tokenize(certain.decode(errors="ignore"))[:1]
        return mask_of(first, len(mask)) if self._matcher.validate_tokens(first) else mask

    def _miss(self) -> str | None:
        if not self._lark.checks:
            return None
        ended = self._matcher.deep_copy()  # a number at the very end is captured only by the EOS
        ended.consume_token(self._vocabulary.tokens.eos_token)
        for name, text in ended.get_captures():
            if name in self._lark.checks and (miss := self._lark.checks[name].miss(text)):
                return miss
        return ended.get_error() or None


class GrammarCompiler:
    """Compiles grammars for one tokenizer, from any thread. The vocabulary is indexed on first use."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(eos_token_ids)
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(GRAMMARS_KEPT)(self._compile)  # a batch has one grammar for all

    def compile(
        self, structured: StructuredOutputs | None, salt: str = "", reply: ReplyGrammar | None = None
    ) -> Grammar:
        """With a reply's grammar, `structured` is its answer.

        Salts share no compiled grammar, because a quick answer would show that another had sent it.
        """
        from core_engine.engine.structured.lark import source_of

        source = source_of(structured) if structured else ""
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"the grammar has {len(source)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
        matcher, lark, lane = self._compiled(source, salt, reply)
        if matcher.is_error():
            error = matcher.get_error()
            if lark.text != source:  # it points into text that the client did not write
                error = re.sub(r"^(?:at )?\d+\(\d+\): |\n +\d+ \| (?s:.*)", "", error)
            raise RequestError(f"the structured output cannot be compiled: {error[:1000]}")
        return Grammar(matcher.deep_copy(), lark, self.indexed_vocabulary(), lane)

    def _compile(self, source: str, salt: str, reply: ReplyGrammar | None) -> tuple[LLMatcher, Lark, Lane]:
        from core_engine.engine.structured.gbnf import is_gbnf
        from core_engine.engine.structured.lark import lark_of

        def written(compiles: Callable[[str], bool] | None = None) -> Lark:
            lark = lark_of(source, compiles)
            if reply is None:
                return lark
            answer = f"\nanswer: %lark {{\n{lark.text}\n}}" if reply.has_answer else ""
            if len(text := reply.lark(compiles) + answer) > MAX_REPLY_GRAMMAR_CHARACTERS:
                raise RequestError(
                    f"the tools' grammar has {len(text)} characters, and the limit is {MAX_REPLY_GRAMMAR_CHARACTERS}; "
                    "offer fewer tools, or smaller schemas"
                )
            return replace(lark, text=text, marker_ids=tuple(reply.syntax.markers.by_id))

        lark = written()
        limits = _GBNF_LIMITS if is_gbnf(source) else _REPLY_LIMITS if reply else {}
        matcher = self._matcher(lark.text, **limits)
        may_be_eased = (reply and reply.functions) or (lark.checks and "Unsatisfiable" not in matcher.get_error())
        if matcher.is_error() and may_be_eased:
            deadline = time.monotonic() + TRIAL_SECONDS

            def compiles(part: str) -> bool:
                if time.monotonic() > deadline:
                    raise RequestError(f"the JSON schema took over {TRIAL_SECONDS} s to compile; simplify its patterns")
                return not self._matcher(part).is_error()

            lark = written(functools.cache(compiles))
            matcher = self._matcher(lark.text, **limits)
        return matcher, lark, Lane()

    def _matcher(self, lark: str, **raised: Any) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        tokens, limits = self.indexed_vocabulary().tokens, LLParserLimits(verbose_errors=False, **raised)
        grammar = LLMatcher.grammar_from_lark(lark)
        # llguidance recurses along references from rule to rule, and a stack that overflows ends the process.
        with ThreadPoolExecutor(1) as thread:
            with self._lock:
                usual = threading.stack_size(2**23 + STACK_BYTES_PER_CHARACTER * min(len(lark), MAX_GRAMMAR_CHARACTERS))
                try:
                    compiling = thread.submit(LLMatcher, tokens, grammar, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            return compiling.result()

    def indexed_vocabulary(self) -> _Vocabulary:
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._vocabulary is None:
                size, words = max(self._vocab_size, len(self._tokenizer)), -(-self._vocab_size // 32)
                try:
                    tokens = from_tokenizer(self._tokenizer, size, self._eos_token_ids or None)
                except ValueError as error:
                    raise RequestError(f"this model's tokenizer cannot give structured output: {error}") from error
                eos = mask_of(tokens.eos_tokens, words)
                special = mask_of(filter(tokens.is_special_token, range(size)), words)
                self._vocabulary = _Vocabulary(tokens, eos, ~special | eos)
            return self._vocabulary


def mask_of(token_ids: Iterable[int], words: int) -> IntArray:
    flags = np.zeros(32 * words, dtype=np.bool_)
    flags[list({token_id for token_id in token_ids if token_id < len(flags)})] = True
    return np.packbits(flags, bitorder="little").view(np.int32)
