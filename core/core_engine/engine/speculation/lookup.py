"""Prompt lookup: guesses that the text goes on as it did where it last stood."""

from collections import deque
from collections.abc import Mapping

from core_engine.engine.scheduling.job import Job, Plan
from core_engine.engine.speculation.source import HitRate, RunStep, Source

TOKENS_INDEXED_IN_A_STEP = 2048
RUNS_INDEXED = 2**19
"""Shared by all sequences, at about 100 bytes each. An index that comes to twice its share starts over."""
_PRIORS = (0.1, 0.2, 0.4, 0.6, 0.8, 0.9)
"""The chance that a match goes on, if it is 1, 2, 4, 8, 16 or 32 tokens long."""


class PromptLookup(Source):
    def __init__(self, most: int, shortest: int, longest: int) -> None:
        self.most = most
        self._lengths = sorted({shortest, round((shortest * longest) ** 0.5), longest}, reverse=True)
        self._repeats: dict[Job, Repeats] = {}

    def chances(self, limits: Mapping[Job, int]) -> dict[Job, list[float]]:
        for job in limits:
            budget, share = max(1, TOKENS_INDEXED_IN_A_STEP // len(limits)), RUNS_INDEXED // len(limits)
            repeats = self._repeats.get(job)
            if repeats is None or repeats.unseen > budget + self.most or repeats.runs > 2 * share:
                repeats = self._repeats[job] = Repeats(job.sequences[0].token_ids, self._lengths)
            repeats.catch_up(budget if repeats.runs < share else 0)
        return {job: self._repeats[job].chances(limit) for job, limit in limits.items()}

    def guess(self, counts: Mapping[Job, int], plan: Plan, run: RunStep) -> dict[Job, list[int]]:
        return {job: self._repeats[job].following(count) for job, count in counts.items()}

    def forget(self, *, everything: bool = False) -> None:
        self._repeats = {job: one for job, one in self._repeats.items() if job.is_running and not everything}


class Repeats:
    """Follows a growing list of tokens, and the earlier place that its end repeats, in constant time for each."""

    def __init__(self, tokens: list[int], lengths: list[int]) -> None:
        self._tokens, self._lengths = tokens, lengths
        self._ends: dict[int, int] = {}
        """By the hash of a run of one of the `lengths`, where it last ended."""
        self._unindexed = self._seen = len(tokens) - 1
        self._place = self._matched = 0
        """So many tokens before that place are the same as the last ones."""
        self._rates = [HitRate(prior) for prior in _PRIORS]

    @property
    def runs(self) -> int:
        return len(self._ends)

    @property
    def unseen(self) -> int:
        """Steps that ask for no guess, such as those beside a prompt, add tokens too."""
        return len(self._tokens) - self._seen

    def catch_up(self, budget: int) -> None:
        """Takes in the new tokens, and up to `budget` of those that it began with, the latest first."""
        if self._unindexed and budget:
            self._index_backwards(max(0, self._unindexed - budget), self._unindexed)
        while self._seen < len(self._tokens):
            self._seen += 1
            self._take_in(self._seen)

    def chances(self, limit: int) -> list[float]:
        return [self._rate(self._matched + more).chance for more in range(limit if self._matched else 0)]

    def following(self, count: int) -> list[int]:
        """Where the text runs out it has been repeating, so go round again."""
        rest = self._tokens[self._place : self._place + count]
        return [rest[index % len(rest)] for index in range(count)]

    def _index_backwards(self, start: int, stop: int) -> None:
        for length in self._lengths:
            backwards = self._tokens[max(0, start + 1 - length) : stop][::-1]
            runs = zip(*(backwards[shift:] for shift in reversed(range(length))), strict=False)
            deque(map(self._ends.setdefault, map(hash, runs), range(stop, start, -1)), maxlen=0)
        self._unindexed = start

    def _take_in(self, end: int) -> None:
        tokens = self._tokens
        if self._matched:  # this tells whether a guess would have been right, even if none was made
            is_right = tokens[self._place] == tokens[end - 1]
            self._rate(self._matched).add(is_right, 1)
            self._place, self._matched = self._place + 1, (self._matched + 1) * is_right
        for length in self._lengths:
            if length <= end:
                key = hash(tuple(tokens[end - length : end]))
                if length > self._matched and key in self._ends:
                    self._place, self._matched = self._ends[key], length
                self._ends[key] = end

    def _rate(self, matched: int) -> HitRate:
        return self._rates[min(matched.bit_length(), len(_PRIORS)) - 1]
