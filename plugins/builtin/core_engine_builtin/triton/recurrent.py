"""Launches the programs of state layers."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from core_engine_builtin.triton.programs import recurrent


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, rows: Tensor, out: Tensor
) -> None:
    (size, channels), tile_m, tile_n = weight.shape, 16, 128
    recurrent.convolve[(len(x), cdiv(channels, tile_n))](
        *(x, x.stride(0), weight.contiguous(), bias, state, out, out.stride(0), rows, *rows.stride(), len(x)),
        *(size, channels, silu, tile_m, tile_n),
    )


def scan(
    heads: tuple[Tensor, Tensor, Tensor, Tensor],
    *,
    dt: Tensor,
    dt_bias: Tensor,
    rates: Tensor,
    state: Tensor,
    rows: Tensor,
    dt_limits: tuple[float, float] = (0.0, 0.0),
    beta: Tensor | None = None,
    skip: Tensor | None = None,
) -> None:
    """`heads` are the query, the key, the value and the output."""
    (tokens, groups, key_dim), (_, count, value_dim) = heads[1].shape, heads[2].shape
    padded = next_power_of_2(key_dim)
    tile_n = min(next_power_of_2(value_dim), max(1, 2048 // padded))
    recurrent.scan[(tokens, count, cdiv(value_dim, tile_n))](
        *(argument for tensor in heads for argument in (tensor, *tensor.stride()[:2])),
        *(dt, dt.stride(0), dt_bias, *map(float, dt_limits), rates, beta, 0 if beta is None else beta.stride(0), skip),
        *(state, rows, *rows.stride(), tokens, count, count // groups, key_dim, padded, value_dim, tile_n),
    )
