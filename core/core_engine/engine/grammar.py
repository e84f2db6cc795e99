"""Structured output: which tokens a JSON schema, regex, choice or Lark grammar allows next."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from core_engine.contracts.errors import RequestError
from core_engine.contracts.step import IntArray

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from core_engine.config.sampling import StructuredOutputs

MAX_GRAMMAR_CHARACTERS = 250_000
MAX_SCHEMA_DEPTH = 64
STACK_BYTES_PER_CHARACTER = 2048
GRAMMARS_KEPT = 16


class Grammar:
    """One sequence's place in a grammar. Use it from one thread at a time."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._unread: list[int] = []

    def fork(self) -> Grammar:
        twin = Grammar(self._matcher.deep_copy(), self._vocab_size)
        twin._unread = list(self._unread)
        return twin

    def accept(self, token_id: int) -> None:
        """Costs nothing: the token is parsed by the next `mask`, so a slow grammar never holds up the caller."""
        self._unread.append(token_id)

    def mask(self) -> IntArray:
        """The tokens that may come next, as in `Draw.allowed`. Only EOS, once the text can go no further."""
        unread, self._unread = self._unread, []
        self._matcher.consume_tokens(unread)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise RequestError(f"the structured output cannot be continued: {self._matcher.get_error()}")
        return np.frombuffer(bits, dtype=np.int32)[: -(-self._vocab_size // 32)].copy()


class GrammarCompiler:
    """Compiles grammars for one tokenizer, from any thread. The vocabulary is indexed on first use."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(eos_token_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(GRAMMARS_KEPT)(self._compile)  # a batch has one grammar for all

    def compile(self, structured: StructuredOutputs) -> Grammar:
        source = _source(structured)
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"the grammar has {len(source)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
        matcher = self._compiled(source)
        if matcher.is_error():
            hint = "\nwrite the grammar in Lark's syntax, not GBNF" if "::=" in (structured.grammar or "") else ""
            raise RequestError(f"the structured output cannot be compiled: {matcher.get_error()[:1000]}{hint}")
        return Grammar(matcher.deep_copy(), self._vocab_size)

    def _compile(self, source: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary, limits = self._indexed_vocabulary(), LLParserLimits(verbose_errors=False)
        # llguidance recurses along references from rule to rule, and a stack that overflows ends the process.
        with ThreadPoolExecutor(1) as thread:
            with self._lock:
                usual = threading.stack_size(2**23 + STACK_BYTES_PER_CHARACTER * len(source))
                try:
                    compiling = thread.submit(LLMatcher, vocabulary, source, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            return compiling.result()

    def _indexed_vocabulary(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, len(self._tokenizer))
                try:
                    self._vocabulary = from_tokenizer(self._tokenizer, size, self._eos_token_ids or None)
                except ValueError as error:
                    raise RequestError(f"this model's tokenizer cannot give structured output: {error}") from error
            return self._vocabulary


def prepared_schema(schema: Mapping[str, Any] | str) -> str:
    """The schema as JSON text, checked against the limits, with the compiler's options inside it."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise TypeError(f"found {type(parsed).__name__}")
        if _nested_deeper_than(parsed, MAX_SCHEMA_DEPTH):
            raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} levels deep")
        # Left free to write whitespace, a small model may write nothing else.
        options = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
        return json.dumps({"x-guidance": options, **parsed}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the JSON schema is not a usable JSON object: {error}") from error


def _nested_deeper_than(value: object, limit: int) -> bool:
    """Whether lists and dicts nest more than `limit` levels deep, found without recursion."""
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def _source(structured: StructuredOutputs) -> str:
    from llguidance import grammar_from, regex_to_lark

    try:
        if structured.regex is not None:
            return grammar_from("regex", regex_to_lark(structured.regex, use_ascii="d"))  # \d is 0 to 9 alone
        if structured.choice is not None:
            choices = " | ".join(json.dumps(text) for text in structured.choice)
            if isinstance(structured.choice, str) or {*map(type, structured.choice)} != {str}:
                raise RequestError("choice must be a list of one or more strings")
            return grammar_from("lark", f"start: CHOICE\nCHOICE: {choices}")
        if structured.grammar is not None:
            return grammar_from("lark", structured.grammar)
        schema = {"type": "object"} if structured.json is None else structured.json
        return grammar_from("json_schema", prepared_schema(schema))
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"the structured output cannot be read: {error}") from error
