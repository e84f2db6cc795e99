"""A model's formats, made ready for one tokenizer and one request's tools."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import regex

from core_engine.chat.formats.description import CallFormat, ReasoningFormat
from core_engine.chat.formats.markers import ANY_MARKER, Markers, any_of

Pattern: TypeAlias = regex.Pattern[str]
_WITHOUT_CALLS = ("reasoning_open", "reasoning_end", "markup", "first_markup")


def compiled(pattern: str) -> Pattern:
    return regex.compile(pattern, regex.DOTALL)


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
            if isinstance(member, cached_property) and (self.calls or name in _WITHOUT_CALLS):
                getattr(self, name)
        return self

    @cached_property
    def reasoning_open(self) -> Pattern:
        return compiled(self._any(self.reasoning.open))

    @cached_property
    def reasoning_end(self) -> Pattern:
        """Some models go straight on to a call. Only a token shows that they do, and not merely write of one."""
        marked = [self.markers.marked(opener) for opener in (self.calls.opener if self.calls else ())]
        tokens = [opener for opener in marked if re.search(f"[{ANY_MARKER}]", opener)]
        return compiled(f"{self._any(self.reasoning.close)}|(?P<opener>{self._any(*tokens)})")

    @cached_property
    def markup(self) -> Pattern:
        """What ends a run of the answer's text."""
        skipped = self._any(self.reasoning.then, self.reasoning.answer, *self.reasoning.skip)
        return compiled(f"{skipped}|(?P<opener>{self._any(*self.calls.opener if self.calls else ())})")

    @cached_property
    def first_markup(self) -> Pattern:
        return compiled(
            f"{self.markup.pattern}|(?P<opener>{self._any(*self.calls.first_opener if self.calls else ())})"
        )

    @cached_property
    def first_head(self) -> Pattern:
        """From the opener to the first call's arguments."""
        assert self.calls
        return compiled(rf"{any_of(self.markers.regex(one.lstrip()) for one in self.calls.before)}\s*{self._head}")

    @cached_property
    def next_head(self) -> Pattern:
        assert self.calls
        return compiled(rf"\s*{self.markers.regex(self.calls.between)}\s*{self._head}")

    @cached_property
    def head(self) -> Pattern:
        return compiled(self._head)

    @cached_property
    def tail(self) -> Pattern:
        """From the end of the arguments to the end of the call."""
        assert self.calls
        tails = [call.partition("{arguments}")[2] for call in self.calls.call]
        return compiled(rf"\s*{self._any(*tails)}" if all(map(str.strip, tails)) else "")

    @cached_property
    def _head(self) -> str:
        assert self.calls
        name = f"(?P<name>{self._name})"
        heads = [self.markers.regex(call.partition("{arguments}")[0].lstrip(), name=name) for call in self.calls.call]
        # A name that ends the head could yet become a longer one.
        ending = r"(?=\s*\{)" if self.calls.values == "json" else r"(?:(?<![\w.:-])|(?=[^\w.:-]))"
        return any_of(dict.fromkeys(heads)) + ending

    @cached_property
    def _name(self) -> str:
        return any_of(map(re.escape, sorted(self.names, key=len, reverse=True)))

    def _any(self, *patterns: str) -> str:
        return any_of(
            self.markers.regex(one.strip(), name=self._name) for one in dict.fromkeys(patterns) if one.strip()
        )
