"""From logits to tokens and logprobs. Tokens are ordered by logit, and those that tie by id."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from core_engine.contracts.step import Candidate, Draw, IntArray, Scores, StepResult


class Outcome(NamedTuple):
    token_id: int
    scores: Scores | None = None
    candidates: Sequence[Candidate] | None = None


def result_of(outcomes: Sequence[Outcome], **more: Any) -> StepResult:
    return StepResult(
        token_ids=[outcome.token_id for outcome in outcomes],
        logprobs={i: outcome.scores for i, outcome in enumerate(outcomes) if outcome.scores is not None},
        candidates={i: outcome.candidates for i, outcome in enumerate(outcomes) if outcome.candidates is not None},
        **more,
    )


class Drawn(NamedTuple):
    token_ids: Sequence[int] | Tensor
    """On the device, for the next step."""
    read: Callable[[], Sequence[Outcome]]
    not_finite: Sequence[int] = ()
    """The draws' rows that were not. A device's sampler cannot know yet, and tells the `FiniteCheck`."""


class Sampler(Protocol):
    """No method waits for the device or keeps `logits`. Call what they return once the device is done."""

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Drawn:
        """Row i of `logits` belongs to draws[i]."""

    def score(self, logits: Tensor, targets: IntArray, num_logprobs: int) -> Callable[[], list[Scores]]: ...
