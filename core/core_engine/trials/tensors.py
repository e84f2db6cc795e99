"""Tensors laid out to expose a careless backend, and their comparison with the expected ones."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from core_engine.trials.failures import require

PADDING = 8
"""Elements on each side of a row. Eight keep 16-byte alignment, as the slices of a merged projection do."""

PERIOD = 65521

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
"""As a share of an element's size plus its row's typical size."""


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    """A large one repeats, which is faster. Its period is a prime, so no mistake in an index lands on it."""
    count = math.prod(shape)
    if count <= 2 * PERIOD:
        return torch.randn(shape, generator=generator, dtype=torch.float32)
    return normal(generator, PERIOD).repeat(-(-count // PERIOD))[:count].view(shape)


class Buffers:
    """Hands out views with NaN all around them: a stray read spoils the result and a stray write can be seen."""

    def __init__(self, device: str, dtype: str, *, strided: bool) -> None:
        self._device, self._dtype = device, torch_dtype(dtype)
        self._margin = PADDING if strided else 0
        self._surroundings: list[Tensor] = []

    def new(self, *shape: int, contiguous_dims: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        """Filled with NaN, or in int32 with its bits, which are no valid index."""
        if dtype == torch.int32:
            return self.new(*shape, contiguous_dims=contiguous_dims, dtype=torch.float32).view(dtype)
        outer, width, margin = shape[:-contiguous_dims], math.prod(shape[-contiguous_dims:]), self._margin
        padded = (outer[0] + 1, *outer[1:], width + 2 * margin)
        whole = torch.full(padded, torch.nan, dtype=dtype or self._dtype, device=self._device)
        self._surroundings += [whole[-1], whole[..., :margin], whole[..., margin + width :]]
        return whole[:-1, ..., margin : margin + width].view(shape)

    def check_surroundings(self) -> None:
        require(all(part.isnan().all() for part in self._surroundings), "it wrote outside the tensors it was given")


def wrong_elements(found: Tensor, expected: Tensor, tolerance: float, *, pooled: bool = False) -> Tensor:
    """A mask, in which NaN always counts as wrong. `pooled` takes no row for smaller than the average one."""
    squares = expected.square().mean(-1, keepdim=True)
    typical = (squares.maximum(squares.mean()) if pooled else squares).sqrt()
    return ~((found - expected).abs_() <= (expected.abs() + typical).mul_(tolerance))


def difference(found: Tensor, expected: Tensor, tolerance: float, *, pooled: bool = False) -> str | None:
    """The first wrong element and how many there are, or None if the two agree."""
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)}, expected {list(expected.shape)}"
    wrong = wrong_elements(found, expected, tolerance, pooled=pooled).nonzero()
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    return (
        f"has {float(found[first]):.6g} at {list(first)}, expected {float(expected[first]):.6g} "
        f"({len(wrong)} of {found.numel()} values are wrong)"
    )


@dataclass(frozen=True)
class Margin:
    """Room beyond the kit's tolerances, for sizes that nobody has tried before."""

    factor: float = 1.0
    least: float = 0.0
    pooled: bool = False

    def difference(self, found: Tensor, expected: Tensor, tolerance: float) -> str | None:
        return difference(found, expected, max(self.least, self.factor * tolerance), pooled=self.pooled)


NO_MARGIN = Margin()


def constant_factor(found: Tensor, expected: Tensor) -> float:
    """The multiple of `expected` that is nearest to `found`."""
    return float((found * expected).sum() / expected.square().sum())
