"""A linear layer's weights on the host, in any format: cut for a rank, or stacked with their neighbours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import CustomLinear

_ROUNDING_GROUP = 32
_ROUNDING_ROWS = 2048


@dataclass(frozen=True)
class Origin:
    """Which rows and columns of a module's weight a matrix is, so that an adapter's can be cut alike."""

    module: str
    shape: tuple[int, int]
    rows: Sequence[int]
    columns: range

    @classmethod
    def whole(cls, module: str, shape: tuple[int, int]) -> "Origin":
        return cls(module, shape, range(shape[0]), range(shape[1]))


@dataclass(frozen=True, eq=False)
class Matrix:
    name: str
    shape: tuple[int, int]
    """[outputs, inputs]."""
    weight: Tensor | PackedWeight | CustomLinear
    bias: Tensor | None = None
    origin: Origin | None = None

    def outputs(self, span: range) -> "Matrix":
        if len(span) == self.shape[0]:
            return self
        weight, rows = self._divisible(), slice(span.start, span.stop)
        share = weight[rows] if isinstance(weight, Tensor) else weight.outputs(span.start, span.stop)
        bias = None if self.bias is None else self.bias[rows].clone()
        origin = self.origin and replace(self.origin, rows=self.origin.rows[rows])
        # A view would keep the other ranks' shares alive.
        return Matrix(self.name, (len(span), self.shape[1]), share.clone(), bias, origin)

    def select(self, rows: list[int]) -> "Matrix":
        """These outputs, in this order."""
        weight = self.weight
        if isinstance(weight, CustomLinear):
            weight = CustomLinear(forward=_Selection(weight.forward, rows))
        elif isinstance(weight, Tensor):
            weight = weight[rows]
        else:
            weight = weight.select(rows)
        origin = self.origin and replace(self.origin, rows=[self.origin.rows[row] for row in rows])
        bias = None if self.bias is None else self.bias[rows]
        return Matrix(self.name, (len(rows), self.shape[1]), weight, bias, origin)

    def inputs(self, span: range) -> "Matrix":
        """The shares' results are to be summed, so only the first keeps the bias."""
        if len(span) == self.shape[1]:
            return self
        weight, columns = self._divisible(), slice(span.start, span.stop)
        share = weight[:, columns] if isinstance(weight, Tensor) else weight.inputs(span.start, span.stop)
        origin = self.origin and replace(self.origin, columns=self.origin.columns[columns])
        return Matrix(self.name, (self.shape[0], len(span)), share.clone(), None if span.start else self.bias, origin)

    def _divisible(self) -> Tensor | PackedWeight:
        if isinstance(self.weight, CustomLinear):
            raise ConfigError(f"{self.name} is in a format that cannot be divided; use tensor_parallel_size=1")
        return self.weight


@dataclass(frozen=True)
class _Selection:
    """Some outputs of a layer that can only be run whole."""

    whole: Callable[[Tensor], Tensor]
    rows: list[int]

    def __call__(self, x: Tensor) -> Tensor:
        return self.whole(x)[:, self.rows]


def stack(parts: Sequence[Matrix]) -> Matrix | None:
    """One matrix with the outputs of all, if their formats agree."""
    if len(parts) == 1:
        return parts[0]
    dense = [part.weight for part in parts if isinstance(part.weight, Tensor)]
    packed = [part.weight for part in parts if isinstance(part.weight, PackedWeight)]
    forwards = [part.weight.forward for part in parts if isinstance(part.weight, CustomLinear)]
    selections = [forward for forward in forwards if isinstance(forward, _Selection)]
    weight: Tensor | PackedWeight | CustomLinear
    if len(dense) == len(parts):
        weight = torch.cat(dense)
    elif len(packed) == len(parts) and all(packed[0].stacks_with(other) for other in packed[1:]):
        weight = PackedWeight.stack(packed)
    elif len(selections) == len(parts) and all(one.whole is selections[0].whole for one in selections):
        weight = CustomLinear(forward=_Selection(selections[0].whole, [row for one in selections for row in one.rows]))
    else:
        return None
    bias = next((part.bias for part in parts if part.bias is not None), None)
    if bias is not None:
        bias = torch.cat([bias.new_zeros(part.shape[0]) if part.bias is None else part.bias for part in parts])
    return Matrix(parts[0].name, (sum(part.shape[0] for part in parts), parts[0].shape[1]), weight, bias)


def round_to_nearest(weight: Tensor, bits: int) -> PackedWeight:
    """Quantize small groups of inputs, each over its own range."""
    inputs, highest = weight.shape[1], 2**bits - 1
    codes, scales, zeros = [], [], []
    for rows in weight.split(_ROUNDING_ROWS):
        values = torch.nn.functional.pad(rows.float(), (0, -inputs % _ROUNDING_GROUP))
        values = values.unflatten(1, (-1, _ROUNDING_GROUP))
        low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)
        scale = ((high - low) / highest).clamp(min=2**-24).half()
        zero = (-low / scale).round().clamp(max=highest)
        codes.append(((values / scale).round() + zero).clamp(0, highest).byte().flatten(1)[:, :inputs])
        scales.append(scale[..., 0])
        zeros.append(zero[..., 0].byte())
    groups = torch.arange(inputs, dtype=torch.int32) // _ROUNDING_GROUP
    return PackedWeight(
        codes=torch.cat(codes), bits=bits, scales=torch.cat(scales), zeros=torch.cat(zeros), groups=groups
    )
