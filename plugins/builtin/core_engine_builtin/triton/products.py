"""Chooses the program and the tiles for a product with `Matrices`."""

import torch
from core_engine.plugin import Activation
from torch import Tensor
from triton import cdiv, next_power_of_2

from core_engine_builtin.triton.matrices import Matrices
from core_engine_builtin.triton.programs.products import finish, multiply_row, multiply_tiles
from core_engine_builtin.triton.programs.unpacking import dequantize

MAX_SPLITS = 8


def multiply_one_token(
    x: Tensor,
    matrices: Matrices,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    chosen: Tensor | None = None,
) -> None:
    """With experts, `chosen` names one for each row of `out`."""
    # Each of a program's 128 threads reads 128 bits of four outputs at a time. Short rows leave room for more outputs.
    full_tile = 128 * 128 // (matrices.bits or 8 * matrices.data.element_size())
    tile_k = max(matrices.span, min(full_tile, next_power_of_2(matrices.columns)))
    tile_n = min(64, 4 * full_tile // tile_k)
    multiply_row[(cdiv(matrices.outputs, tile_n), len(out))](
        *(x, x.stride(0), out, out.stride(0), bias, chosen),
        **matrices.arguments,
        PARTS=2 if activation else 1,
        PAIRS_PER_ROW=len(out) // len(x),
        ACTIVATION=activation,
        TILE_N=tile_n,
        TILE_K=tile_k,
    )


def multiply_tokens(
    x: Tensor,
    matrices: Matrices,
    out: Tensor,
    *,
    processors: int,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    lists: Tensor | None = None,
) -> None:
    """With experts, `lists` holds the rows of `out` that each computes."""
    experts, tokens = (1, len(x)) if lists is None else (len(lists), lists.shape[1] - 1)
    parts, outputs, rows_each = 2 if activation else 1, matrices.outputs, cdiv(len(out), experts)
    tile_m, tile_n, tile_k = _tiles(matrices, rows_each, x.dtype)
    # Splitting the columns makes enough programs of a matrix with few outputs.
    wanted = (4 if tile_m == 16 else 2) * processors // (cdiv(outputs, tile_n) * parts)
    splits = 1 if lists is not None else max(1, min(wanted, MAX_SPLITS, matrices.columns // tile_k))
    partials = x.new_empty(len(out), parts, splits, outputs, dtype=torch.float32 if lists is None else x.dtype)
    multiply_tiles[(cdiv(outputs, tile_n), cdiv(rows_each, tile_m), experts * parts * splits)](
        *(x, x.stride(0), partials, lists, tokens),
        **matrices.arguments,
        PARTS=parts,
        PAIRS_PER_ROW=len(out) // len(x),
        SPLITS=splits,
        TILE_M=tile_m,
        TILE_N=tile_n,
        TILE_K=tile_k,
    )
    finish[(cdiv(len(out), 8), cdiv(outputs, 128))](
        partials, bias, out, out.stride(0), len(out), outputs, parts, splits, activation, TILE_M=8, TILE_N=128
    )


def dense(matrices: Matrices, dtype: torch.dtype) -> Tensor:
    """All the matrices, one below another."""
    if not matrices.bits:
        return matrices.data.flatten(0, 1)
    count, tile_n, tile_k = len(matrices.data), 32, 256
    result = matrices.data.new_empty(count * matrices.outputs, matrices.inputs, dtype=dtype)
    grid = (cdiv(matrices.outputs, tile_n), cdiv(matrices.columns, tile_k), count)
    dequantize[grid](result, **matrices.arguments, TILE_N=tile_n, TILE_K=tile_k)
    return result


def _tiles(matrices: Matrices, rows: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """Rows, outputs and columns. A packed tile needs 128 columns: 16 words, the least that tensor cores take."""
    if dtype == torch.float32:
        return 16, 64, 128 if matrices.bits else 32
    if matrices.bits:
        return (16, 64, 256) if rows <= 16 else (64, 64, 128)
    return (16, 64, 128) if rows <= 16 else (64, 128, 64)
