"""Turns a checkpoint's weights into operations, so that models know nothing of formats, ranks or devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from core_engine.contracts import plain
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.kernels import (
    Activation,
    Expert,
    ExpertActivation,
    ExpertWeights,
    Kernels,
    Projection,
    Routing,
    fuses_experts,
    is_recordable,
)
from core_engine.contracts.model.tensors import Linear
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import CustomLinear
from core_engine.model.matrix import Matrix, round_to_nearest, stack
from core_engine.model.ranks import Ranks
from core_engine.model.weights import Weights

Operation = Callable[[Tensor, Tensor], None]
"""From its first argument into its second."""
ExpertMatrices = tuple[Matrix | None, Matrix, Matrix]
"""The gate, up and down projections."""


class Operations:
    def __init__(self, *, weights: Weights, kernels: Kernels, ranks: Ranks, head_bits: int | None) -> None:
        self.weights, self.kernels, self.ranks = weights, kernels, ranks
        self._head_bits = head_bits
        self._shared_buffers: dict[int, Tensor] = {}
        self.only_kernels = True
        """Whether every operation built so far is the kernels' own, and none is left to PyTorch."""

    @property
    def recordable(self) -> bool:
        return self.only_kernels and (self.ranks.size == 1 or self.kernels.spec.device != "cpu")

    def buffer(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Room for the largest step."""
        spec = self.kernels.spec
        return torch.empty(spec.max_tokens, width, dtype=dtype or self.weights.activation_dtype, device=spec.device)

    def _shared_buffer(self, width: int) -> Tensor:
        """For values that last only as long as one operation."""
        if width not in self._shared_buffers:
            self._shared_buffers[width] = self.buffer(width)
        return self._shared_buffers[width]

    def note_call(self, function: Callable[..., None]) -> None:
        """A PyTorch body that the kernels inherit may wait for the device, or be invisible to a recording."""
        if not is_recordable(function):
            self.only_kernels = False

    def linear(self, *parts: Matrix) -> Operation:
        """The parts' outputs side by side, from one product where their formats agree."""
        kernels, whole = self.kernels, stack(parts)
        if whole is None:
            return _side_by_side([self.linear(part) for part in parts], [part.shape[0] for part in parts])
        if isinstance(whole.weight, CustomLinear):
            self.only_kernels = False
            return _custom(whole.weight, None if whole.bias is None else whole.bias.to(kernels.spec.device))
        prepared = kernels.prepare_linear(weight=whole.weight, bias=whole.bias)
        return lambda x, out: kernels.linear(x=x, weight=prepared, out=out)

    def function(self, matrix: Matrix) -> Callable[[Tensor], Tensor]:
        """A linear layer that returns its result."""
        linear, outputs = self.linear(matrix), matrix.shape[0]

        def run(x: Tensor) -> Tensor:
            linear(x, out := x.new_empty(len(x), outputs))
            return out

        return run

    def gathered_linear(self, *parts: Matrix) -> Operation:
        """From all the inputs to the parts' outputs side by side, of which this rank computes its share."""
        widths = [part.shape[0] for part in parts]
        shares = [self.linear(part.outputs(self.ranks.share(part.shape[0]))) for part in parts]
        return _side_by_side(list(map(self._gathered, shares, widths)), widths)

    def _gathered(self, linear: Operation, outputs: int) -> Operation:
        ranks, width = self.ranks, len(self.ranks.share(outputs))

        def run(x: Tensor, out: Tensor) -> None:
            part = x.new_empty(len(x), width)
            linear(x, part)
            ranks.gather(part, out)

        return linear if ranks.size == 1 else run

    def gated(self, gate: Matrix, up: Matrix, activation: Activation) -> Operation:
        kernels = self.kernels
        unbiased = gate.bias is None and up.bias is None
        if unbiased and not isinstance(gate.weight, CustomLinear) and not isinstance(up.weight, CustomLinear):
            prepared = kernels.prepare_gated(gate=gate.weight, up=up.weight)
            return lambda x, out: kernels.gated_linear(x=x, weight=prepared, activation=activation, out=out)
        project, scratch = self.linear(gate, up), self._shared_buffer(2 * gate.shape[0])

        def run(x: Tensor, out: Tensor) -> None:
            both = scratch[: len(x)]
            project(x, both)
            gates, ups = both.chunk(2, dim=1)
            kernels.gated_activation(gate=gates, up=ups, activation=activation, out=out)

        return run

    def read_experts(
        self, gate: Linear | None, up: Linear, down: Linear, *, count: int, width: int, inner: int, root: str = ""
    ) -> list[ExpertMatrices]:
        """This rank's share of each, whether they are stored one by one or stacked."""
        read, share = partial(self.weights.matrix, root=root), self.ranks.share(inner)
        return [
            (
                read(gate, (inner, width), expert=expert).outputs(share) if gate else None,
                read(up, (inner, width), expert=expert).outputs(share),
                read(down, (width, inner), expert=expert).inputs(share),
            )
            for expert in range(count)
        ]

    def mixture(self, experts: Sequence[ExpertMatrices], activation: ExpertActivation) -> Callable[..., None]:
        """As `Kernels.mixture`, without its weights."""
        kernels = self.kernels
        if (whole := _as_projections(experts)) is not None:
            self.note_call(kernels.mixture)
            return partial(kernels.mixture, weights=kernels.prepare_mixture(experts=whole, activation=activation))

        self.only_kernels = False
        functions = [
            plain.expert_of(
                kernels, self.function(gate) if gate else None, self.function(up), self.function(down), activation
            )
            for gate, up, down in experts
        ]
        return partial(plain.mixture, experts=functions)

    def fused_experts(
        self, experts: Sequence[ExpertMatrices], routing: Routing, activation: ExpertActivation
    ) -> Callable[..., None] | None:
        """As `Kernels.experts`, with only its tensors left to give, if the kernels have it and it can do the job."""
        kernels, whole = self.kernels, _as_projections(experts)
        if not fuses_experts(kernels, routing, activation):
            return None
        weights = [
            ExpertWeights(gate=one.gate.weight, up=one.up.weight, down=one.down.weight)
            for one in whole or ()
            if one.gate and one.gate.bias is None and one.up.bias is None and one.down.bias is None
        ]
        if len(weights) < len(experts):
            return None
        prepared, function = kernels.prepare_experts(experts=weights), cast(Activation, activation)
        return partial(kernels.experts, weights=prepared, routing=routing, activation=function)

    def embedding(self, name: str, shape: tuple[int, int]) -> Operation:
        """Divided by vocabulary."""
        share = self.ranks.share(shape[0])
        return self._embedding(self._lookup(_rows(self.weights.table(name, shape), share)), share)

    def vocabulary(
        self, embedding: str, head: str, shape: tuple[int, int], *, tied: bool, bias: bool = False
    ) -> tuple[Operation, Operation]:
        """The embedding and the output head, each divided by vocabulary. Tied ones are held once."""
        weights, kernels, share = self.weights, self.kernels, self.ranks.share(shape[0])
        if tied:
            embedding = weights.checkpoint.find(embedding, head)
        table = _rows(weights.table(embedding, shape), share)
        if tied and set(weights.checkpoint.under(head)) <= {"bias"}:
            offsets = weights.tensor(f"{head}.bias", shape[:1], weights.activation_dtype) if bias else None
            own = None if offsets is None else offsets[share.start : share.stop].clone()
            matrix = Matrix(head, (len(share), shape[1]), table, own)
        else:
            matrix = weights.matrix(Linear(head, bias=bias), shape, precise=True).outputs(share)
        if self._head_bits is not None:
            if not isinstance(matrix.weight, Tensor):
                raise ConfigError(f"{head} is already quantized in this checkpoint; leave quantize_head out")
            matrix = replace(matrix, weight=round_to_nearest(matrix.weight, self._head_bits))

        if tied and matrix.bias is None and _same(matrix.weight, table):
            if isinstance(table, Tensor):
                lookup, prepared = kernels.prepare_tied(weight=table)
            else:
                lookup, prepared = kernels.prepare_packed_embedding(weight=table)

            def project(x: Tensor, out: Tensor) -> None:
                kernels.linear(x=x, weight=prepared, out=out)

            return self._embedding(lookup, share), self._gathered(project, shape[0])
        return self._embedding(self._lookup(table), share), self._gathered(self.linear(matrix), shape[0])

    def _lookup(self, table: Tensor | PackedWeight) -> object:
        if isinstance(table, Tensor):
            return self.kernels.prepare_embedding(weight=table)
        return self.kernels.prepare_packed_embedding(weight=table)[0]

    def _embedding(self, table: object, share: range) -> Operation:
        kernels, ranks = self.kernels, self.ranks
        if ranks.size == 1:
            return lambda token_ids, out: kernels.embed(token_ids=token_ids, table=table, out=out)

        def run(token_ids: Tensor, out: Tensor) -> None:
            nearest = token_ids.clamp(share.start, share.stop - 1)
            kernels.embed(token_ids=nearest - share.start, table=table, out=out)
            out.masked_fill_((nearest != token_ids)[:, None], 0)
            ranks.sum(out)

        return run


def _as_projections(experts: Sequence[ExpertMatrices]) -> list[Expert] | None:
    """None if one is in a format of its own."""
    whole = []
    for matrices in experts:
        gate, up, down = (
            None
            if one is None or isinstance(one.weight, CustomLinear)
            else Projection(weight=one.weight, bias=one.bias)
            for one in matrices
        )
        if up is None or down is None or (gate is None) != (matrices[0] is None):
            return None
        whole.append(Expert(gate=gate, up=up, down=down))
    return whole


def _rows(table: Tensor | PackedWeight, span: range) -> Tensor | PackedWeight:
    if len(span) == table.shape[0]:
        return table
    rows = table[span.start : span.stop] if isinstance(table, Tensor) else table.outputs(span.start, span.stop)
    return rows.clone()


def _same(first: object, second: object) -> bool:
    return first is second or (isinstance(first, Tensor) and isinstance(second, Tensor) and first.equal(second))


def _side_by_side(operations: Sequence[Operation], widths: Sequence[int]) -> Operation:
    def run(x: Tensor, out: Tensor) -> None:
        for operation, width, stop in zip(operations, widths, accumulate(widths), strict=True):
            operation(x, out[:, stop - width : stop])

    return operations[0] if len(operations) == 1 else run


def _custom(layer: CustomLinear, bias: Tensor | None) -> Operation:
    def run(x: Tensor, out: Tensor) -> None:
        out.copy_(layer.forward(x) if bias is None else layer.forward(x) + bias)

    return run
