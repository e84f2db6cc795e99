"""What the sources of guesses have in common. A wrong guess costs time, and can never change an answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from core_engine.contracts.step import Step, StepResult
from core_engine.engine.scheduling.job import Job, Plan

RunStep = Callable[[Step], StepResult]

_WEIGHT_OF_PRIOR = 3
_MEMORY = 0.97


class Source(ABC):
    most: int
    """The most guesses for one sequence in a step."""
    usual_cost = 0.0
    """Of making one guess for each sequence, in plain steps, until that has been measured."""

    @abstractmethod
    def chances(self, limits: Mapping[Job, int]) -> dict[Job, list[float]]:
        """For as many guesses as it can make, the chance that each is right if those before it are."""

    def backlog(self, job: Job) -> int:
        """The tokens, such as a prompt, that it must read before it can guess."""
        return 0

    @abstractmethod
    def guess(self, counts: Mapping[Job, int], plan: Plan, run: RunStep) -> dict[Job, list[int]]:
        """Up to so many tokens for each, before `plan` runs."""

    def learn(self, job: Job, guessed: int, accepted: int) -> None:  # noqa: B027
        """What became of its guesses."""

    @abstractmethod
    def forget(self, *, everything: bool = False) -> None:
        """Let go of the jobs that have left the cache. With `everything`, the workers are gone."""


class HitRate:
    """How often recent guesses were right."""

    __slots__ = ("_hits", "_prior", "_tries")

    def __init__(self, prior: float) -> None:
        self._prior, self._hits, self._tries = prior, 0.0, 0.0

    def add(self, hits: int, tries: int, *, age: int = 1) -> None:
        kept = _MEMORY**age
        self._hits, self._tries = self._hits * kept + hits, self._tries * kept + tries

    @property
    def chance(self) -> float:
        return (self._hits + _WEIGHT_OF_PRIOR * self._prior) / (self._tries + _WEIGHT_OF_PRIOR)
