"""Whether a call fits what a function takes."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Parameters:
    positional: tuple[str, ...] = ()
    keywords: frozenset[str] = frozenset()
    required: frozenset[str] = frozenset()
    more_positional: bool = False
    more_keywords: bool = False
    """It accepts any keyword, and nothing tells which of them it heeds."""
    defaults: Mapping[str, str] = field(default_factory=dict, compare=False)
    """As source writes them."""
    presumed: bool = field(default=False, compare=False)
    """A decorator or metaclass that cannot be read stands in between, and may take something else."""
    home: str = field(default="", compare=False)
    """The module in which its keywords end up."""

    def __str__(self) -> str:
        rest = [name for name in self.defaults if name in self.keywords and name not in self.positional]
        rest = sorted(self.keywords - {*self.positional, *rest}) + rest
        names = [*self.positional, *(["*args"] if self.more_positional else ["*"] if rest else []), *rest]
        words = [
            name if name in self.required or "*" in name else f"{name}={self.defaults.get(name, '...')}"
            for name in names
        ]
        return f"({', '.join(words + ['**kwargs'] * self.more_keywords)})"

    @staticmethod
    def of(function: Callable[..., Any]) -> Parameters | None:
        """Of an imported object. A wrapper speaks for itself, as it may add arguments or supply some."""
        try:
            every = inspect.signature(function, follow_wrapped=False).parameters.values()
        except (TypeError, ValueError):
            return None
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return Parameters(
            positional=tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY),
            keywords=frozenset(p.name for p in named if p.kind != p.POSITIONAL_ONLY),
            required=frozenset(p.name for p in named if p.default is p.empty),
            more_positional=any(p.kind == p.VAR_POSITIONAL for p in every),
            more_keywords=any(p.kind == p.VAR_KEYWORD for p in every),
        )

    def after(self, positional: int, keywords: Collection[str] = ()) -> Parameters:
        """What is left once these arguments are supplied."""
        supplied = {*self.positional[:positional], *keywords}
        return replace(
            self,
            positional=self.positional[positional:],
            keywords=self.keywords - supplied,
            required=self.required - supplied,
        )

    def mismatches(self, positional: int, keywords: Collection[str]) -> list[str]:
        """Why such a call would raise TypeError, as phrases that follow the function's name."""
        phrases = []
        if positional > len(self.positional) and not self.more_positional:
            phrases.append(f"takes {len(self.positional)} positional arguments, and is given {positional}")
        rest = self.after(positional, keywords)
        for keyword in keywords:
            if keyword in self.keywords and keyword in self.positional[:positional]:
                phrases.append(f"is given {keyword!r} both by position and by keyword")
            elif keyword not in self.keywords and not self.more_keywords:
                kin = sorted(name for name in rest.keywords if name in keyword or keyword in name)
                nearest = difflib.get_close_matches(keyword, kin, n=1, cutoff=0.8)
                phrases.append(f"has no keyword {keyword!r}" + "".join(f" (it has {name!r})" for name in nearest))
        return phrases + [f"requires {name!r}, which is not passed" for name in sorted(rest.required)]

    def doubts(self, keywords: Collection[str]) -> list[str]:
        """Why such a call may do something else than its caller means, although it would not raise."""
        swallowed = [repr(keyword) for keyword in keywords if self.more_keywords and keyword not in self.keywords]
        return [f"takes {', '.join(swallowed)} only through **kwargs, and may ignore them"] if swallowed else []
