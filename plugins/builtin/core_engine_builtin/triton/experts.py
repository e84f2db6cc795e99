"""Launches the programs that route tokens and run their experts."""

from typing import NamedTuple

from core_engine.plugin import Routing
from torch import Tensor
from triton import cdiv, next_power_of_2

from core_engine_builtin.triton.device import Card
from core_engine_builtin.triton.matrices import Matrices
from core_engine_builtin.triton.products import Ending, multiply_rows, multiply_tokens
from core_engine_builtin.triton.programs.routing import choose_experts, list_pairs, sum_pairs

COLUMNS = 1024


class Mixture(NamedTuple):
    first: Matrices
    """Each expert's gate, if it has one, and its up projection."""
    ending: Ending
    down: Matrices


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None, scales: Tensor | None, chosen: Tensor, shares: Tensor
) -> None:
    groups = routing.groups if routing.top_groups < routing.groups else 1
    size, top_k = logits.shape[1] // groups, routing.top_k
    choose_experts[(len(logits),)](
        *(logits, logits.stride(0), bias, scales, chosen, chosen.stride(0), shares, shares.stride(0)),
        *(groups, next_power_of_2(groups), size, next_power_of_2(size), routing.top_groups),
        *(top_k, next_power_of_2(top_k), routing.score == "softmax", routing.renormalize),
        num_warps=1,
    )


def mix(x: Tensor, chosen: Tensor, shares: Tensor, mixture: Mixture, out: Tensor, card: Card) -> None:
    (tokens, top_k), width, (first, ending, down) = chosen.shape, out.shape[1], mixture
    chosen, shares, experts = chosen.contiguous(), shares.contiguous(), len(down.stored.data)
    inner, results = x.new_empty(tokens * top_k, first.form.outputs), x.new_empty(tokens * top_k, width)
    if tokens == 1:
        multiply_rows(x, first, inner, ending=ending, chosen=chosen)
        multiply_rows(inner, down, results, chosen=chosen)
    else:
        lists = chosen.new_empty(experts, tokens + 1)
        list_pairs[(experts,)](chosen, lists, tokens, top_k, COLUMNS)
        multiply_tokens(x, first, inner, card, ending=ending, lists=lists)
        multiply_tokens(inner, down, results, card, lists=lists)
    sum_pairs[(tokens, cdiv(width, COLUMNS))](results, shares, out, out.stride(0), width, top_k, COLUMNS)
