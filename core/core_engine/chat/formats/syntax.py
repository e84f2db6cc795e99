"""A model's formats, made ready for one tokenizer and one request's tools."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import regex

from core_engine.chat.formats.description import CallFormat, ReasoningFormat
from core_engine.chat.formats.markers import ANY_MARKER, Markers, any_of
from core_engine.chat.lazy import lazy
from core_engine.schemas import patterns

Pattern: TypeAlias = regex.Pattern[str]
_WITHOUT_CALLS = ("reasoning_open", "reasoning_end", "markup", "first_markup")
_LONG_RUN = 64


def adds_only_blanks(unread: str, text: str) -> bool:
    """To a long run of them. They can wait for what follows, as to read the run again each time would be quadratic."""
    return len(unread) >= _LONG_RUN and (unread[-_LONG_RUN:] + text).isspace()


@lru_cache(256)
def compiled(pattern: str) -> Pattern:
    """Kept for the whole process, so it must hold nothing of a request."""
    return regex.compile(pattern, regex.DOTALL)


def compiled_apart(pattern: str) -> Pattern:
    return patterns.compiled_apart(pattern, regex.DOTALL)


@dataclass(frozen=True)
class Syntax:
    """Its regexes are for marked text."""

    markers: Markers
    reasoning: ReasoningFormat
    calls: CallFormat | None = None
    names: tuple[str, ...] = ()

    def compiled(self) -> "Syntax":
        """Hundreds of names take a while, which the step loop and the event loop should not wait for."""
        for name, member in vars(Syntax).items():
            if isinstance(member, lazy) and (self.calls or name in _WITHOUT_CALLS):
                getattr(self, name)
        return self

    @lazy
    def reasoning_open(self) -> Pattern:
        return compiled(self._any(self.reasoning.open))

    @lazy
    def reasoning_end(self) -> Pattern:
        """Some models go straight on to a call. Only a token shows that they do, and not merely write of one."""
        marked = [self.markers.marked(opener) for opener in (self.calls.opener if self.calls else ())]
        tokens = [opener for opener in marked if re.search(f"[{ANY_MARKER}]", opener)]
        return compiled_apart(f"{self._any(self.reasoning.close)}|(?P<opener>{self._any(*tokens)})")

    @lazy
    def markup(self) -> Pattern:
        """What ends a run of the answer's text."""
        skipped = f"(?P<then>{self._any(self.reasoning.then)})|{self._any(self.reasoning.answer, *self.reasoning.skip)}"
        return compiled_apart(f"{skipped}|(?P<opener>{self._any(*self.calls.opener if self.calls else ())})")

    @lazy
    def first_markup(self) -> Pattern:
        return compiled_apart(
            f"{self.markup.pattern}|(?P<opener>{self._any(*self.calls.first_opener if self.calls else ())})"
        )

    @lazy
    def first_head(self) -> Pattern:
        """From the opener to the first call's arguments."""
        assert self.calls
        before = any_of(self.markers.regex(one.lstrip()) for one in self.calls.before)
        return compiled_apart(rf"{before}\s*+{self._head}")

    @lazy
    def next_head(self) -> Pattern:
        assert self.calls
        return compiled_apart(rf"\s*+{self.markers.regex(self.calls.between)}\s*+{self._head}")

    @lazy
    def head(self) -> Pattern:
        return compiled_apart(self._head)

    @lazy
    def tail(self) -> Pattern:
        """From the end of the arguments to the end of the call."""
        assert self.calls
        tails = [call.partition("{arguments}")[2] for call in self.calls.call]
        return compiled_apart(rf"\s*+{self._any(*tails)}" if all(map(str.strip, tails)) else "")

    @lazy
    def _head(self) -> str:
        assert self.calls
        name = f"(?P<name>{self._name})"
        heads = [self.markers.regex(call.partition("{arguments}")[0].lstrip(), name=name) for call in self.calls.call]
        # A name that ends the head could yet become a longer one.
        ending = r"(?=\s*\{)" if self.calls.values == "json" else r"(?:(?<![\w.:-])|(?=[^\w.:-]))"
        return any_of(dict.fromkeys(heads)) + ending

    @lazy
    def _name(self) -> str:
        return any_of(map(re.escape, sorted(self.names, key=len, reverse=True)))

    def _any(self, *patterns: str) -> str:
        return any_of(
            self.markers.regex(one.strip(), name=self._name) for one in dict.fromkeys(patterns) if one.strip()
        )
