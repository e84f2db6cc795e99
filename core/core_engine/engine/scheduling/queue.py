"""Which waiting job starts next. Owners take turns; within one, priority decides and then its calls take turns."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from core_engine.engine.scheduling.job import Job

T = TypeVar("T")

MOST_OVERTAKINGS = 64
"""After so many of its owner's jobs have started before it, the job that has waited longest starts."""

_Jobs = OrderedDict[Job, None]


class Shares:
    """How many running sequences each owner has, and each of its calls."""

    def __init__(self, running: Iterable[Job]) -> None:
        self.owners: Counter[str] = Counter()
        self.calls: Counter[tuple[str, int]] = Counter()
        for job in running:
            self.add(job)

    def add(self, job: Job) -> None:
        self.owners[job.request.owner] += job.num_sequences
        self.calls[job.call] += job.num_sequences


@dataclass
class _Line:
    """One owner's."""

    by_age: _Jobs = field(default_factory=OrderedDict)
    by_priority: dict[int, OrderedDict[tuple[str, int], _Jobs]] = field(default_factory=dict)
    overtakings: int = 0


class FairQueue:
    def __init__(self) -> None:
        self._lines: OrderedDict[str, _Line] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[Job]:
        return (job for line in self._lines.values() for job in line.by_age)

    def __contains__(self, job: Job) -> bool:
        return job.request.owner in self._lines and job in self._lines[job.request.owner].by_age

    def add(self, job: Job, *, first: bool = False) -> None:
        """`first` among those of its priority, for one that has run before."""
        line = self._lines.setdefault(job.request.owner, _Line())
        calls = line.by_priority.setdefault(job.request.priority, OrderedDict())
        line.by_age[job] = calls.setdefault(job.call, OrderedDict())[job] = None
        if first:
            calls.move_to_end(job.call, last=False)
            calls[job.call].move_to_end(job, last=False)

    def head(self, shares: Shares) -> Job:
        line = self._lines[_least(self._lines, shares.owners.__getitem__)]
        if line.overtakings >= MOST_OVERTAKINGS:
            return next(iter(line.by_age))
        calls = line.by_priority[min(line.by_priority)]
        return next(iter(calls[_least(calls, shares.calls.__getitem__)]))

    def start(self, job: Job) -> None:
        self._lines[job.request.owner].overtakings += 1
        self.end_turn(job)
        self.remove(job)

    def end_turn(self, job: Job) -> None:
        """Its owner and its call now come after others that have as many running."""
        if line := self._lines.get(job.request.owner):
            self._lines.move_to_end(job.request.owner)
            if job.call in line.by_priority.get(job.request.priority, ()):
                line.by_priority[job.request.priority].move_to_end(job.call)

    def remove(self, job: Job) -> None:
        line = self._lines[job.request.owner]
        calls = line.by_priority[job.request.priority]
        if job is next(iter(line.by_age)):
            line.overtakings = 0
        del line.by_age[job], calls[job.call][job]
        if not calls[job.call]:
            del calls[job.call]
        if not calls:
            del line.by_priority[job.request.priority]
        if not line.by_age:
            del self._lines[job.request.owner]


def _least(keys: Iterable[T], running: Callable[[T], int]) -> T:
    """The first of those with the fewest running. It reads no more keys than are running, however many wait."""
    seen = []
    for key in keys:
        if not running(key):
            return key
        seen.append(key)
    return min(seen, key=running)
