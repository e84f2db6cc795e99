"""Seeded operands, the same for the kernels under test and for `reference`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from core_engine.contracts.kernels import KernelSpec
from core_engine.contracts.packed import PackedWeight
from core_engine.trials.kernels.forms import Form, random_weight
from core_engine.trials.kernels.runs import SLOTS, UNUSED_SLOT, Run, rows_of
from core_engine.trials.tensors import Buffers, normal, torch_dtype


class Operands:
    """Values are rounded as `spec` says. `exact` then holds them in float32 on the host, for the oracle."""

    def __init__(self, spec: KernelSpec, tokens: int, *, strided: bool = True, exact: bool = False) -> None:
        self.tokens = tokens
        self._spec, self._exact, self._strided = spec, exact, strided
        self._device = "cpu" if exact else spec.device
        self._generator = torch.Generator().manual_seed(tokens)
        self._draws: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self.buffers = Buffers(self._device, "float32" if exact else spec.activation_dtype, strided=strided)
        self.tensors: dict[str, Tensor] = {}
        """Everything that an operation may touch, by its argument's name. All of it is compared afterwards."""
        self.checks: list[Callable[[], None]] = []
        """For what has more than one right value."""

    def refill(self) -> None:
        """New values in the same memory, as before a replay."""
        for tensor, draw in self._draws:
            tensor.copy_(draw())

    def input(
        self, name: str, *shape: int, size: float = 1.0, change: Callable[[Tensor], Tensor] = torch.clone
    ) -> Tensor:
        """[tokens, *shape]."""
        tensor = self.buffers.new(self.tokens, *shape)
        return self._track(name, tensor, lambda: self._round(change(self._normal(*tensor.shape) * size)))

    def out(self, *shape: int, filler: float = torch.nan) -> Tensor:
        return self._track("out", self.buffers.new(self.tokens, *shape), lambda: torch.tensor(filler))

    def result(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """[tokens, *shape], of a type of its own."""
        tensor = self.buffers.new(1, self.tokens, *shape, dtype=dtype)[0]
        return self._track(name, tensor, lambda: torch.tensor(-1))

    def constant(self, name: str, values: Tensor) -> Tensor:
        return self._track(name, torch.empty_like(values, device=self._device), lambda: values)

    def indices(self, name: str, limit: int) -> Tensor:
        tensor = torch.empty(self.tokens, dtype=torch.int32, device=self._device)
        return self._track(name, tensor, lambda: self._integers(limit, self.tokens))

    def router_logits(
        self, experts: int, *, ties: bool = False, nan: bool = False, change: Callable[[Tensor], Tensor] = torch.clone
    ) -> Tensor:
        """Equal or well apart, and too small for a sigmoid to make them equal.

        With `nan`, every other token has one, each at another expert.
        """

        def draw() -> Tensor:
            ranks = self._normal(self.tokens, experts).argsort()
            logits = (ranks // 3 if ties else ranks).float() * (1 / 4 if experts <= 16 else min(1 / 32, 8 / experts))
            logits = change(self._round(logits).float())
            for token in range(0, self.tokens if nan else 0, 2):
                logits[token, token // 2 % experts] = torch.nan
            return logits

        return self._track("router_logits", self.buffers.new(self.tokens, experts), draw)

    def choices(self, top_k: int, *, compared: bool) -> dict[str, Tensor]:
        """For `route` to fill."""
        choices = {}
        for name, dtype, filler in ("chosen", torch.int32, -1), ("shares", torch.float32, torch.nan):
            tensor = self.buffers.new(self.tokens, top_k, dtype=dtype)
            choices[name] = self._track(name if compared else None, tensor, partial(torch.tensor, filler))
        return choices

    def floats(self, name: str, *shape: int, mean: float = 0.0, size: float = 1.0) -> Tensor:
        """A small weight, which is float32 whatever the dtypes."""
        return self.constant(name, mean + size * self._normal(*shape))

    def rates(self, heads: int) -> Tensor:
        """From a long memory to a short one."""
        return self.constant("rates", torch.logspace(-2, 0, heads, dtype=torch.float32))

    def state(self, *shape: int, filler: float) -> Tensor:
        """Its layout is the kernels' own, so only a slot that no call names is compared."""
        state = self.buffers.new(1, SLOTS, *shape, contiguous_dims=1 + len(shape), dtype=torch.float32)[0]
        self._track(None, state, lambda: torch.tensor(filler))
        self._track(f"state[{UNUSED_SLOT}]", state[UNUSED_SLOT], lambda: torch.tensor(1.0))
        return state

    def rows(self, runs: Sequence[Run]) -> Tensor:
        """All padding until `refill`, as when a worker records a step before serving."""
        values = rows_of(runs)
        rows = self.buffers.new(3, self.tokens, dtype=torch.int32).T
        rows = self._track("rows", rows if self._strided else rows.contiguous(), lambda: values)
        return rows.zero_()

    def cos_sin(self, positions: int, head_dim: int) -> Tensor:
        angles = self._normal(positions, head_dim // 2) * 3
        table = self.buffers.new(positions, head_dim, dtype=torch.float32)
        return table.copy_(torch.cat([angles.cos(), angles.sin()], dim=-1))

    def bias(self, width: int) -> Tensor:
        return self._round(self._normal(width))

    def norm_weight(self, width: int) -> Tensor:
        return self._round(1 + self._normal(width) / 2).to(self._device)

    def on_device(self, values: Tensor) -> Tensor:
        return values.contiguous().to(self._device)

    def dense(self, outputs: int, inputs: int) -> Tensor:
        return self._round(self._normal(outputs, inputs) * inputs**-0.5, self._spec.dtype)

    def weight(self, outputs: int, inputs: int, form: Form) -> Tensor | PackedWeight:
        if form.shard:
            whole = self.weight(outputs + 5, inputs + 40, replace(form, shard=False))
            if isinstance(whole, PackedWeight):
                return whole.outputs(5, 5 + outputs).inputs(24, 24 + inputs)
            return self._lay_out(whole[5:, 24 : 24 + inputs])
        if form.bits is None:
            dense = self.dense(outputs, inputs)
            return self._lay_out(dense.T.contiguous().T) if form.transposed else dense
        packed = random_weight(outputs, inputs, form, self._generator)
        return replace(packed, codes=self._lay_out(packed.codes.T.contiguous().T)) if form.transposed else packed

    def _lay_out(self, weight: Tensor) -> Tensor:
        return weight if self._strided else weight.contiguous()

    def _track(self, name: str | None, tensor: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        if name is not None:
            self.tensors[name] = tensor
        self._draws.append((tensor, draw))
        return tensor.copy_(draw())

    def _round(self, values: Tensor, dtype: str | None = None) -> Tensor:
        rounded = values.to(torch_dtype(dtype or self._spec.activation_dtype))
        return rounded.float() if self._exact else rounded

    def _normal(self, *shape: int) -> Tensor:
        return normal(self._generator, *shape)

    def _integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator)
