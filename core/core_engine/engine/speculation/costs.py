"""What guessing costs on this model and machine, measured from the steps that run anyway. The unit is a plain step."""

from collections import deque
from collections.abc import Hashable
from statistics import median_low

from core_engine.engine.scheduling.job import Job, Plan
from core_engine.engine.speculation.source import Source

_SAMPLES_KEPT = 7
_FEWEST_SAMPLES = 3
_STEPS_TO_FORGET_A_SAMPLE = 256
"""So that a cost that keeps guesses from being made is measured again."""
_STEPS_BETWEEN_PLAIN_ONES = 48
_ROWS_OF_A_PROMPT = 32


class Costs:
    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._plain: deque[float] = deque(maxlen=_FEWEST_SAMPLES)
        """The seconds of those jobs' latest steps without guesses."""
        self._prompt_token: deque[float] = deque(maxlen=_FEWEST_SAMPLES)
        self._samples: dict[Hashable, deque[float]] = {}
        self._estimates: dict[Hashable, float] = {}
        self._steps = self._since_plain = 0

    def can_compare(self, plan: Plan) -> bool:
        """Whether it is known how long this step takes without guesses."""
        is_recent = len(self._plain) > 1 and self._since_plain < _STEPS_BETWEEN_PLAIN_ONES
        return is_recent and self._jobs == [chunk.job for chunk in plan.chunks]

    def of_rows(self, jobs: int, rows: int) -> float:
        """Of verifying so many guesses.

        Until that is measured, it goes by the latest of any number, and at first by how large the batch is.
        """
        of_any = self._estimates.get(jobs.bit_length(), min(0.7, jobs / (jobs + 8)))
        return self._estimates.get((jobs.bit_length(), rows.bit_length()), of_any) * rows / jobs

    def of_guessing(self, jobs: int, source: Source) -> float:
        return self._estimates.get((jobs.bit_length(), source), source.usual_cost)

    def of_reading(self, jobs: int, source: Source, tokens: int) -> float:
        """A draft is taken to be as much quicker than the main model at a prompt as it is at decoding."""
        return tokens * min(self._prompt_token, default=0) / median_low(self._plain) * self.of_guessing(jobs, source)

    def note_prompt(self, plan: Plan, seconds: float) -> None:
        if plan.tokens >= _ROWS_OF_A_PROMPT:
            self._prompt_token.append(seconds / plan.tokens)

    def note_guessing(self, jobs: int, source: Source, depth: int, seconds: float) -> None:
        self._add((jobs.bit_length(), source), seconds / median_low(self._plain) / depth)

    def note_step(self, plan: Plan, seconds: float) -> None:
        """Of one in which every sequence decodes."""
        jobs = [chunk.job for chunk in plan.chunks]
        if rows := plan.tokens - len(jobs):
            self._since_plain += 1
            each = max(0.0, seconds / median_low(self._plain) - 1) * len(jobs) / rows
            self._add(len(jobs).bit_length(), each)
            self._add((len(jobs).bit_length(), rows.bit_length()), each)
        else:
            if jobs != self._jobs:
                self._plain.clear()
            self._jobs, self._since_plain = jobs, 0
            self._plain.append(seconds)
        self._steps += 1
        if self._steps % _STEPS_TO_FORGET_A_SAMPLE == 0:
            self._forget_the_oldest()

    def forget_jobs(self) -> None:
        if not all(job.is_running for job in self._jobs):
            self._jobs = []

    def _add(self, key: Hashable, sample: float) -> None:
        samples = self._samples.setdefault(key, deque(maxlen=_SAMPLES_KEPT))
        samples.append(sample)
        if len(samples) >= _FEWEST_SAMPLES:  # a low one, as other programs and a size's first use only ever add time
            self._estimates[key] = sorted(samples)[len(samples) // 3]

    def _forget_the_oldest(self) -> None:
        for key in list(self._estimates):
            self._samples[key].popleft()
            if len(self._samples[key]) < _FEWEST_SAMPLES:
                del self._estimates[key]
