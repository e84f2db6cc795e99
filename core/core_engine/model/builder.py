"""What every part needs to add itself to a model's forward pass."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from core_engine.config.setup import ModelSetup
from core_engine.contracts.kernels import Activation
from core_engine.contracts.model.mixers import Rope
from core_engine.contracts.model.spec import ModelSpec
from core_engine.contracts.model.tensors import LayerNorm, Linear, Norm
from core_engine.model.adapters import AdapterSites
from core_engine.model.caches import Caches
from core_engine.model.inputs import Inputs
from core_engine.model.matrix import Matrix, Origin
from core_engine.model.operations import Operations
from core_engine.model.program import Buffer, Call


class Builder:
    def __init__(
        self, spec: ModelSpec, setup: ModelSetup, operations: Operations, caches: Caches, inputs: Inputs
    ) -> None:
        self.spec, self.setup, self.operations, self.caches, self.inputs = spec, setup, operations, caches, inputs
        self.kernels, self.ranks, self.weights = operations.kernels, operations.ranks, operations.weights
        landmark = spec.final_norm.tensor if spec.final_norm else f"{spec.embedding}.weight"
        stored = (root for root in spec.roots if f"{root}{landmark}" in self.weights.checkpoint)
        self.root = next(stored, spec.roots[0])
        self.adapters = AdapterSites(setup, self.kernels.spec.device) if setup.adapter_slots else None
        self.calls: list[Call] = []
        self.layer = 0
        self.place = -1
        """Of the cache of the mixer that is being added, in `spec.caches`."""
        self.keys_of: dict[int, dict[str, Any]] = {}
        """By layer, the arguments of `Caches.attend` that say what its attention stores, and where."""
        self.mixed: tuple[int, Buffer] | None = None
        """After so many calls no token reads another any more, and this is what the last mixer gave."""
        self.rope_tables: dict[Rope, Tensor] = {}
        self._kept: dict[Hashable, Any] = {}

    def add(self, function: Callable[..., None], /, *positional: Buffer, **keywords: Any) -> None:
        self.operations.note_call(function)
        buffers = {name: value for name, value in keywords.items() if isinstance(value, Buffer)}
        constants = {name: value for name, value in keywords.items() if name not in buffers}
        self.calls.append(Call(function, positional, buffers, constants))

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What layers share."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def buffer(self, role: Hashable, width: int, dtype: torch.dtype | None = None) -> Buffer:
        """One for each role and width, so that all layers work in the same warm memory."""
        buffer: Buffer = self.once((role, width), lambda: Buffer(self.operations.buffer(width, dtype)))
        return buffer

    def matrix(
        self, linear: Linear, outputs: int, inputs: int, *, expert: int | None = None, precise: bool = False
    ) -> Matrix:
        return self.weights.matrix(linear, (outputs, inputs), root=self.root, expert=expert, precise=precise)

    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor, in float32 on the host."""
        return self.weights.tensor(self.root + name, shape, torch.float32)

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().to(self.kernels.spec.device)

    def by_head(self, name: str, heads: int) -> Tensor:
        """This rank's share of a tensor with one number for each head."""
        share = self.ranks.share(heads)
        return self.on_device(self.floats(name, heads)[share.start : share.stop])

    def linear(self, x: Buffer, out: Buffer, *parts: Matrix) -> None:
        """The parts' outputs side by side."""
        self.add(self.operations.linear(*parts), x, out)
        self.adapt(x, out, *(part.origin for part in parts if part.origin))

    def gated(self, x: Buffer, out: Buffer, gate: Matrix, up: Matrix, activation: Activation) -> None:
        if self.adapters is None:
            self.add(self.operations.gated(gate, up, activation), x, out)
        else:  # they come between the products and the activation
            gates, ups = self.project("gate and up", x, gate, up)
            self.add(self.kernels.gated_activation, gate=gates, up=ups, activation=activation, out=out)

    def adapt(self, x: Buffer, out: Buffer, *parts: Origin) -> None:
        """Add what each token's LoRA adapter makes of `x`."""
        if self.adapters is not None:
            slots = self.inputs.adapter_slots
            self.add(self.kernels.add_low_rank, x=x, slots=slots, updates=self.adapters.add(parts), out=out)

    def project(self, role: Hashable, x: Buffer, *parts: Matrix) -> list[Buffer]:
        """Each part's outputs, from as few products as their formats allow."""
        out = self.buffer(role, sum(part.shape[0] for part in parts))
        self.linear(x, out, *parts)
        return out.split(*(part.shape[0] for part in parts))

    def project_back(self, linear: Linear, inputs: int, share: range, x: Buffer, out: Buffer) -> None:
        """From this rank's `share` of the inputs to all of `out`."""
        self.linear(x, out, self.matrix(linear, out.width, inputs).inputs(share))
        if self.ranks.size > 1:
            self.add(self.ranks.sum, out)

    def mark_mixed(self, mixed: Buffer) -> None:
        self.mixed = len(self.calls), mixed

    def norm_weight(self, norm: Norm, width: int, order: list[int] | None = None) -> Tensor:
        weight = torch.ones(width) if norm.tensor is None else self.floats(norm.tensor, width)
        weight = (weight + norm.offset) * norm.multiplier
        return self.on_device((weight if order is None else weight[order]).to(self.weights.activation_dtype))

    def norm(self, norm: Norm, x: Buffer, out: Buffer, order: list[int] | None = None) -> None:
        """Over the last dimension, whose stored elements are in that `order` here."""
        self.add(self.kernels.rms_norm, x=x, weight=self.norm_weight(norm, x.width, order), eps=norm.eps, out=out)

    def layer_norm(self, norm: LayerNorm, x: Buffer, total: Buffer) -> None:
        """total = norm(total + x)."""
        module, weights = self.root + norm.name, self.weights
        names = (  # the first BERT checkpoints have the other names
            weights.checkpoint.find(f"{module}.{new}", f"{module}.{old}")
            for new, old in (("weight", "gamma"), ("bias", "beta"))
        )
        weight, bias = (self.on_device(weights.tensor(name, [x.width], weights.activation_dtype)) for name in names)
        self.add(self.kernels.layer_norm, x=x, addend=total, weight=weight, bias=bias, eps=norm.eps, out=total)

    def wide_norm(self, norm: Norm, x: Buffer, *, heads: int, head_dim: int, groups: int = 1) -> None:
        """In place, over each of `groups` of heads, of which `x` holds this rank's share."""
        share, size = self.ranks.share(heads, head_dim), heads * head_dim // groups
        weight, whole, start = self.norm_weight(norm, heads * head_dim), x, share.start
        if len(share) % size:
            whole, start = self.buffer("all heads", heads * head_dim), 0
            self.add(self.ranks.gather, x.heads(head_dim), whole.heads(head_dim))
        for first in range(0, whole.width, size):
            group, own = whole.columns(first, first + size), weight[start + first : start + first + size]
            self.add(self.kernels.rms_norm, x=group, weight=own, eps=norm.eps, out=group)
        if whole is not x:
            self.copy(whole.columns(share.start, share.stop), x)

    def copy(self, x: Buffer, out: Buffer) -> None:
        self.add(self.kernels.scale_add, x=x, factor=1.0, addend=None, out=out)

    def accumulate(self, x: Buffer, total: Buffer) -> None:
        self.add(self.kernels.scale_add, x=x, factor=1.0, addend=total, out=total)

    def scale(self, x: Buffer, factor: float) -> None:
        if factor != 1:
            self.add(self.kernels.scale_add, x=x, factor=factor, addend=None, out=x)
