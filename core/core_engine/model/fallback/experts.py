"""Stands in for a transformers model's stack of experts. The model's own router has chosen among them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from core_engine import usual
from core_engine.contracts import plain
from core_engine.contracts.errors import Unsupported
from core_engine.contracts.model.tensors import Linear
from core_engine.model.operations import ExpertMatrices, Operations


class _Experts(nn.Module):
    def __init__(self, mixture: Callable[..., None], operations: Operations) -> None:
        super().__init__()
        self._mixture, self._ranks = mixture, operations.ranks

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, chosen, shares = (one.contiguous() for one in (hidden_states, top_k_index.int(), top_k_weights.float()))
        self._mixture(x=x, chosen=chosen, shares=shares, out=(out := torch.empty_like(x)))
        self._ranks.sum(out)
        return out


def experts_module(module: Any, name: str, operations: Operations) -> nn.Module:
    stacks = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    if set(module.state_dict()) != stacks | {f"{stack}_bias" for stack in stacks if module.has_bias}:
        raise Unsupported("experts with parts beyond their projections")
    matrices = _read(module, name, operations)
    if module.has_gate and type(module)._apply_gate.__name__ == "_default_apply_gate":
        try:
            activation = usual.activation(getattr(module.config, "hidden_act", ""))
        except Unsupported:
            pass
        else:
            return _Experts(operations.mixture(matrices, activation), operations)

    def activate(gate: Tensor | None, up: Tensor) -> Any:
        if gate is None:
            return module.act_fn(up)
        return module._apply_gate(torch.stack([gate, up], 1 if module.is_concatenated else 2).flatten(1))

    def expert(gate: Any, up: Any, down: Any) -> Callable[[Tensor], Tensor]:
        return lambda x: down(activate(gate and gate(x), up(x)).contiguous())

    experts = [expert(*(matrix and operations.function(matrix) for matrix in one)) for one in matrices]
    return _Experts(partial(plain.mixture, experts=experts), operations)


def _read(module: Any, name: str, operations: Operations) -> list[ExpertMatrices]:
    count, width, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape

    def stack(part: str) -> Linear:
        return Linear(f"{name}.{part}", bias=module.has_bias, transposed=module.is_transposed)

    def spellings(stacked: Linear, *parts: str) -> Linear:
        for part in parts:
            stacked |= Linear(f"{name}.{{}}.{part}", bias=module.has_bias)
        return stacked

    gate, up = None, stack("up_proj")
    if module.has_gate:
        both = stack("gate_up_proj")
        gate, up = both.split(inner, inner) if module.is_concatenated else both.split(1, 1, repeat=inner)
        gate = spellings(gate, "gate_proj", "w1")
    up, down = spellings(up, "up_proj", "w3"), spellings(stack("down_proj"), "down_proj", "w2")
    return operations.read_experts(gate, up, down, count=count, width=width, inner=inner)
