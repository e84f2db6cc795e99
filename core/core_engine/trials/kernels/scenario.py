"""One operation with its sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from core_engine.contracts.features import PACKED_EMBEDDINGS
from core_engine.trials.kernels import operations as op
from core_engine.trials.kernels.forms import Form
from core_engine.trials.kernels.runs import Calls, count_tokens


@dataclass(frozen=True)
class Scenario:
    name: str
    bind: partial[op.Call]
    """Takes the kernels and the operands."""
    tokens: tuple[int, ...]
    slack: float
    """Rounding errors multiply in a chain of operations."""

    @property
    def methods(self) -> tuple[str, ...]:
        """Of `Kernels`: those that a call of it reaches first."""
        name = self.bind.func.__name__
        both = "embed", "linear"
        several = {"mixture": ("route", "mixture"), "linear_by_head": ("linear_by_head", "scale_add")}
        return {"tied": both, "packed_embedding": both, **several}.get(name, (name,))

    @property
    def features(self) -> frozenset[str]:
        """What kernels must claim to be put through it."""
        needed = frozenset({PACKED_EMBEDDINGS} if self.bind.func is op.packed_embedding else ())
        return needed.union(*(form.features for form in self._forms))

    @property
    def is_packed(self) -> bool:
        return any(form.bits for form in self._forms)

    @property
    def _forms(self) -> list[Form]:
        arguments = [*self.bind.keywords.values(), *self.bind.keywords.get("forms", ())]
        return [argument for argument in arguments if isinstance(argument, Form)]


def scenario(
    operation: Callable[..., op.Call], detail: str = "", /, tokens: tuple[int, ...] = (1, 3, 19), **arguments: Any
) -> Scenario:
    slack = 2.0 if operation in (op.gated_linear, op.activated_linear, op.experts, op.mixture, op.add_low_rank) else 1.0
    return Scenario(f"{operation.__name__} {detail}".strip(), partial(operation, **arguments), tokens, slack)


def on_state(operation: Callable[..., op.Call], detail: str, calls: Calls, **arguments: Any) -> Scenario:
    return scenario(operation, detail, (sum(map(count_tokens, calls)),), calls=calls, **arguments)
