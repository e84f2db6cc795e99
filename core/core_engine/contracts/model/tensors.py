"""Where a checkpoint keeps a part's weights. Names are relative to the decoder's root, as in "layers.0.mlp.up_proj"."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace

HEAD = "lm_head"
"""The output head, which lies outside the root."""


@dataclass(frozen=True)
class Piece:
    """Some outputs of a fused matrix. Its rows are `repeat` runs, each cut into `sizes`; this is cut number `index`."""

    index: int
    sizes: tuple[int, ...]
    repeat: int = 1

    @property
    def total(self) -> int:
        return sum(self.sizes) * self.repeat

    def rows(self) -> list[int]:
        first, size = sum(self.sizes[: self.index]), self.sizes[self.index]
        return [run + first + row for run in range(0, self.total, sum(self.sizes)) for row in range(size)]


@dataclass(frozen=True)
class Linear:
    """A linear layer's module, dense or quantized. Its shape follows from the part that it belongs to."""

    name: str
    """For experts, "{}" in it stands for an expert's number. Without that it is one tensor that stacks them all."""
    _: KW_ONLY
    bias: bool = False
    transposed: bool = False
    """It is stored as [inputs, outputs]."""
    piece: Piece | None = None
    otherwise: Linear | None = None
    """What to read from a checkpoint that has no `name`."""

    def split(self, *sizes: int, repeat: int = 1) -> tuple[Linear, ...]:
        """The layers that are fused in this one. With `repeat`, they take turns that many times, as head by head."""
        return tuple(replace(self, piece=Piece(index, sizes, repeat)) for index in range(len(sizes)))

    def __or__(self, other: Linear) -> Linear:
        """This one, or else `other`."""
        return replace(self, otherwise=other if self.otherwise is None else self.otherwise | other)


@dataclass(frozen=True)
class Norm:
    """RMSNorm, times (offset + weight) * multiplier."""

    tensor: str | None
    """The whole name of the weight. None is a weight of ones."""
    eps: float
    _: KW_ONLY
    offset: float = 0.0
    multiplier: float = 1.0


@dataclass(frozen=True)
class LayerNorm:
    """A module with a weight and a bias."""

    name: str
    eps: float


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself: a module with a weight of [channels, 1, size]."""

    name: str
    size: int
    _: KW_ONLY
    bias: bool = False
