"""`bad_words` as tokens: the last one of a word is banned wherever the output ends with the others."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice

from core_engine.contracts.errors import RequestError


class BadWords:
    def __init__(self, words: Iterable[str], encode: Callable[[str], list[int]], vocab_size: int) -> None:
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            if not (bare := encode(word.lstrip())):
                raise RequestError(f"the tokenizer has no token for {word!r:.60} in bad_words; leave it out")
            for *beginning, last in (bare, encode(f" {word.lstrip()}") or bare):
                if last < vocab_size:
                    self._after[tuple(beginning)].append(last)
        self._longest = max(map(len, self._after), default=0)
        self._lengths_by_last: dict[int, set[int]] = defaultdict(set)
        for known in filter(None, self._after):
            self._lengths_by_last[known[-1]].add(len(known))
        self.last_tokens = {token for tokens in self._after.values() for token in tokens}

    @property
    def look_back(self) -> bool:
        """Whether the ban depends on the tokens before it."""
        return self._longest > 0

    def banned_after(self, newest_first: Iterable[int]) -> tuple[int, ...]:
        output = list(islice(newest_first, self._longest))[::-1]
        lengths = self._lengths_by_last.get(output[-1], ()) if output else ()
        endings = [(), *(tuple(output[-length:]) for length in lengths if length <= len(output))]
        return tuple(token for ending in endings for token in self._after.get(ending, ()))
