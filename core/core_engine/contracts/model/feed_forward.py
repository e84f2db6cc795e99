"""The parts that work on each token by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from core_engine.contracts.kernels import Activation, ExpertActivation, Routing
from core_engine.contracts.model.tensors import Linear, Norm

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class MLP:
    """down(activation(gate(x)) * up(x)), or without a gate down(activation(up(x)))."""

    width: int
    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation | Literal["relu2"]
    output_gate: Linear | None = None
    """It has one output, whose sigmoid multiplies the result."""


@dataclass(frozen=True, kw_only=True)
class Experts:
    """`count` MLPs of `width`, and the router that chooses among them."""

    count: int
    width: int
    gate: Linear | None
    up: Linear
    down: Linear
    activation: ExpertActivation
    router: Linear
    routing: Routing
    router_bias: str | None = None
    """A tensor that is added to the scores for the choice alone."""
    scales: str | None = None
    """A tensor with a factor for each expert's result."""
    multiplier: float = 1.0
    router_norm: Norm | None = None
    """Of the router's input alone, as `norm` is of the experts'."""
    norm: Norm | None = None
    latent: tuple[int, Linear, Linear] | None = None
    """The width that the experts take and give, if it is not the model's, and the projections to it and back."""


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddings:
    """A second embedding of each token, of `width` for every layer and mixed with a projection of the first."""

    width: int
    vocab_size: int
    table: str
    projection: Linear
    norm: Norm


@dataclass(frozen=True, kw_only=True)
class LayerEmbedding:
    """output(activation(gate(x)) * this layer's share of the model's `LayerEmbeddings`)."""

    gate: Linear
    output: Linear
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class CustomPart:
    """A part that a family writes itself, in PyTorch. Every rank runs all of it, and steps are not recorded."""

    forward: Callable[..., Tensor]
    """Takes [tokens, width] and then the tensors, and gives [tokens, width]. It must be a module's own function."""
    tensors: tuple[tuple[str, tuple[int, ...]], ...]
    """Each one's name and shape."""


FeedForward = MLP | Experts | LayerEmbedding | CustomPart
