"""A request's stop strings, indexed once, so that a token costs about the same however many there are."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable


class StopStrings:
    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = sorted(set(stops))
        self._longest = max(map(len, self._sorted))
        by_last = defaultdict(list)
        for stop in self._sorted:
            by_last[stop[-1]].append(stop)
        self._by_last = {last: tuple(alike) for last, alike in by_last.items()}

    def find(self, text: str, checked: int, start: int = 0) -> tuple[int, str] | None:
        """The first from `start` on that ends after the first `checked` characters, and where it starts."""
        ends = range(checked + 1, len(text) + 1)
        if not any(text.endswith(self._by_last.get(text[end - 1], ()), start, end) for end in ends):
            return None
        found = [(text.find(stop, max(start, checked - len(stop) + 1)), stop) for stop in self._sorted]
        return min(match for match in found if match[0] >= 0)

    def settled_length(self, text: str, at_least: int) -> int:
        """Up to an ending that could yet become a stop string. `at_least` is the answer for an earlier text."""
        for start in range(max(at_least, len(text) - self._longest + 1), len(text)):
            following = bisect_right(self._sorted, ending := text[start:])
            if following < len(self._sorted) and self._sorted[following].startswith(ending):
                return start
        return len(text)
