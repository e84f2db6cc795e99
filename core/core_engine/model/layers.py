"""Turns a checkpoint's weights into operations, so that models know nothing of formats, ranks or devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.kernels import Activation, ExpertWeights, Kernels, Routing
from core_engine.contracts.quantization import CustomLinear
from core_engine.model.matrix import Matrix, round_to_nearest, stack
from core_engine.model.ranks import Ranks
from core_engine.model.weights import Weights

Operation = Callable[[Tensor, Tensor], None]
"""From its first argument into its second."""
Mixture = Callable[[Tensor, Tensor, Routing, Tensor], None]
"""From tokens, their router's logits and the rule for choosing experts, into the last argument."""


class Layers:
    def __init__(self, *, weights: Weights, kernels: Kernels, ranks: Ranks, head_bits: int | None) -> None:
        self.weights, self.kernels, self.ranks = weights, kernels, ranks
        self._head_bits = head_bits
        self._shared_buffers: dict[int, Tensor] = {}
        self.recordable = ranks.size == 1 or kernels.spec.device != "cpu"
        """Whether a worker can record every operation built so far."""

    def buffer(self, width: int) -> Tensor:
        """Room for the largest step."""
        spec = self.kernels.spec
        return torch.empty(spec.max_tokens, width, dtype=self.weights.activation_dtype, device=spec.device)

    def _shared_buffer(self, width: int) -> Tensor:
        """For values that last only as long as one operation."""
        if width not in self._shared_buffers:
            self._shared_buffers[width] = self.buffer(width)
        return self._shared_buffers[width]

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.tensor(name, (size,), self.weights.activation_dtype).to(self.kernels.spec.device)

    def linear(self, *parts: Matrix) -> Operation:
        """The parts' outputs side by side, from one product where their formats agree."""
        kernels, whole = self.kernels, stack(parts)
        if whole is None:
            return _side_by_side([self.linear(part) for part in parts], [part.shape[0] for part in parts])
        if isinstance(whole.weight, CustomLinear):
            self.recordable = False
            return _custom(whole.weight, None if whole.bias is None else whole.bias.to(kernels.spec.device))
        prepared = kernels.prepare_linear(weight=whole.weight, bias=whole.bias)
        return lambda x, out: kernels.linear(x=x, weight=prepared, out=out)

    def summed_linear(self, matrix: Matrix, inputs: range) -> Operation:
        """From this rank's share of the inputs to all the outputs."""
        linear, ranks = self.linear(matrix.inputs(inputs)), self.ranks

        def run(x: Tensor, out: Tensor) -> None:
            linear(x, out)
            ranks.sum(out)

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
        plain = gate.bias is None and up.bias is None
        if plain and not isinstance(gate.weight, CustomLinear) and not isinstance(up.weight, CustomLinear):
            prepared = kernels.prepare_gated(gate=gate.weight, up=up.weight)
            return lambda x, out: kernels.gated_linear(x=x, weight=prepared, activation=activation, out=out)
        project, scratch = self.linear(gate, up), self._shared_buffer(2 * gate.shape[0])

        def run(x: Tensor, out: Tensor) -> None:
            both = scratch[: len(x)]
            project(x, both)
            gates, ups = both.chunk(2, dim=1)
            kernels.gated_activation(gate=gates, up=ups, activation=activation, out=out)

        return run

    def experts(self, name: str, *, count: int, width: int, inner: int, activation: Activation) -> Mixture:
        """Each rank holds its share of every expert."""
        kernels, ranks, share = self.kernels, self.ranks, self.ranks.share(inner)
        experts = [
            (gate.outputs(share), up.outputs(share), down.inputs(share))
            for gate, up, down in self.weights.experts(name, count=count, width=width, inner=inner)
        ]
        plain = [
            [part.weight for part in expert if part.bias is None and not isinstance(part.weight, CustomLinear)]
            for expert in experts
        ]
        if any(len(parts) < 3 for parts in plain):
            return self._separate_experts(experts, activation)
        self.recordable &= type(kernels).experts is not Kernels.experts
        prepared = kernels.prepare_experts(experts=[ExpertWeights(gate=g, up=u, down=d) for g, u, d in plain])

        def run(x: Tensor, logits: Tensor, routing: Routing, out: Tensor) -> None:
            kernels.experts(
                x=x, router_logits=logits, weights=prepared, routing=routing, activation=activation, out=out
            )
            ranks.sum(out)

        return run

    def _separate_experts(self, experts: Sequence[tuple[Matrix, Matrix, Matrix]], activation: Activation) -> Mixture:
        """For experts that kernels cannot take whole, as they have biases or a format of their own."""
        self.recordable = False
        ranks, width = self.ranks, experts[0][0].shape[0]
        operations = [(self.gated(gate, up, activation), self.linear(down)) for gate, up, down in experts]

        def run(x: Tensor, logits: Tensor, routing: Routing, out: Tensor) -> None:
            shares, chosen = logits.float().softmax(-1).topk(routing.top_k)
            shares = shares / shares.sum(-1, keepdim=True) if routing.renormalize else shares
            out.zero_()
            for index in chosen.unique().tolist():
                rows, choices = (chosen == index).nonzero(as_tuple=True)
                (gated, down), tokens, inner = operations[index], x[rows], x.new_empty(len(rows), width)
                gated(tokens, inner)
                down(inner, tokens)
                out.index_add_(0, rows, (tokens * shares[rows, choices, None]).to(out.dtype))
            ranks.sum(out)

        return run

    def vocabulary(
        self, embedding: str, head: str, shape: tuple[int, int], *, tied: bool, bias: bool = False
    ) -> tuple[Operation, Operation]:
        """The embedding and the output head, each divided by vocabulary. Tied ones are held once."""
        weights, kernels, share = self.weights, self.kernels, self.ranks.share(shape[0])
        if tied:
            embedding = weights.checkpoint.find(embedding, head)
        table = _rows(weights.tensor(f"{embedding}.weight", shape, weights.dtype), share)
        if tied and set(weights.checkpoint.under(head)) <= {"bias"}:
            offsets = weights.tensor(f"{head}.bias", shape[:1], weights.activation_dtype) if bias else None
            matrix = Matrix(head, (len(share), shape[1]), table, None if offsets is None else _rows(offsets, share))
        else:
            matrix = weights.linear(head, shape, bias=bias, precise=True).outputs(share)
        if self._head_bits is not None:
            if not isinstance(matrix.weight, Tensor):
                raise ConfigError(f"{head} is already quantized in this checkpoint; leave quantize_head out")
            matrix = replace(matrix, weight=round_to_nearest(matrix.weight, self._head_bits))

        if tied and matrix.bias is None and isinstance(matrix.weight, Tensor) and _same(matrix.weight, table):
            lookup, prepared = kernels.prepare_tied(weight=table)

            def project(x: Tensor, out: Tensor) -> None:
                kernels.linear(x=x, weight=prepared, out=out)

            return self._embedding(lookup, share), self._gathered(project, shape[0])
        lookup = kernels.prepare_embedding(weight=table)
        return self._embedding(lookup, share), self._gathered(self.linear(matrix), shape[0])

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


def _rows(tensor: Tensor, span: range) -> Tensor:
    return tensor if len(span) == len(tensor) else tensor[span.start : span.stop].clone()


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or first.equal(second)


def _side_by_side(operations: Sequence[Operation], widths: Sequence[int]) -> Operation:
    def run(x: Tensor, out: Tensor) -> None:
        for operation, width, stop in zip(operations, widths, accumulate(widths), strict=True):
            operation(x, out[:, stop - width : stop])

    return operations[0] if len(operations) == 1 else run


def _custom(layer: CustomLinear, bias: Tensor | None) -> Operation:
    def run(x: Tensor, out: Tensor) -> None:
        out.copy_(layer.forward(x) if bias is None else layer.forward(x) + bias)

    return run
