"""Chooses the program and the tiles for a product with `Matrices`."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from core_engine_builtin.triton.device import Card
from core_engine_builtin.triton.matrices import Form, Matrices
from core_engine_builtin.triton.programs.products import finish, multiply_row, multiply_tiles
from core_engine_builtin.triton.programs.unpacking import unpack_rows

MAX_SPLITS = 8
SLAB_ELEMENTS = 2**24


class Ending(NamedTuple):
    """The activation that follows a product, as `programs.pointwise.combine` takes it."""

    name: str = "none"
    limit: float = 0.0
    alpha: float = 0.0

    @property
    def parts(self) -> int:
        return 1 if self.name in ("none", "relu2") else 2


NO_ENDING = Ending()


class Tiles(NamedTuple):
    rows: int
    outputs: int
    columns: int
    warps: int = 4
    stages: int = 3


def multiply_rows(
    x: Tensor, matrices: Matrices, out: Tensor, *, ending: Ending = NO_ENDING, chosen: Tensor | None = None
) -> None:
    """Each row of `out` reads its matrix anew. With experts, `chosen` names one for each."""
    stored, form = matrices
    tiles = _row_tiles(form, form.bits or 8 * stored.data.element_size())
    multiply_row[(cdiv(form.outputs, tiles.outputs), len(out))](
        *(x, x.stride(0), out, out.stride(0), chosen, stored, form),
        PARTS=ending.parts,
        PAIRS_PER_ROW=len(out) // len(x),
        ACTIVATION=ending,
        TILE_N=tiles.outputs,
        TILE_K=tiles.columns,
        num_warps=tiles.warps,
    )


def multiply_tokens(
    x: Tensor, matrices: Matrices, out: Tensor, card: Card, *, ending: Ending = NO_ENDING, lists: Tensor | None = None
) -> None:
    """With experts, `lists` holds the rows of `out` that each computes."""
    stored, form = matrices
    experts, tokens = (1, len(x)) if lists is None else (len(lists), lists.shape[1] - 1)
    parts, outputs, rows_each = ending.parts, form.outputs, cdiv(len(out), experts)
    tiles = _tiles(form, rows_each, card, x.dtype)
    # Splitting the columns makes enough programs of a matrix with few outputs.
    wanted = card.processors * {16: 4, 64: 2}.get(tiles.rows, 0) // (cdiv(outputs, tiles.outputs) * parts)
    splits = 1 if lists is not None else max(1, min(wanted, MAX_SPLITS, form.columns // tiles.columns))
    partials = out
    if splits > 1 or ending != NO_ENDING:
        partials = x.new_empty(len(out), parts, splits, outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    multiply_tiles[(cdiv(rows_each, tiles.rows), cdiv(outputs, tiles.outputs), experts * parts * splits)](
        *(x, x.stride(0), partials, partials.stride(0), lists, tokens, stored, form),
        PARTS=parts,
        PAIRS_PER_ROW=len(out) // len(x),
        SPLITS=splits,
        TILE_M=tiles.rows,
        TILE_N=tiles.outputs,
        TILE_K=tiles.columns,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    if partials is not out:
        finish[(cdiv(len(out), 8), cdiv(outputs, 128))](
            partials, out, out.stride(0), len(out), outputs, parts, splits, ending, TILE_M=8, TILE_N=128
        )


def multiply_by_library(x: Tensor, matrices: Matrices, out: Tensor) -> None:
    """cuBLAS, with all the matrices one below another. Packed ones are unpacked a slab of rows at a time."""
    stored, form = matrices
    biases = None if stored.biases is None else stored.biases.flatten()

    def multiply(dense: Tensor, first: int) -> None:
        outputs = slice(first, first + len(dense))
        if biases is None:
            torch.mm(x, dense.T, out=out[:, outputs])
        else:
            torch.addmm(biases[outputs], x, dense.T, out=out[:, outputs])

    if not form.bits:
        return multiply(stored.data.flatten(0, 1), 0)
    slabs = cdiv(form.outputs * form.inputs, SLAB_ELEMENTS)
    slab = x.new_empty(cdiv(form.outputs, 128 * slabs) * 128, form.inputs)
    for start in range(0, out.shape[1], form.outputs):
        for first in range(start, start + form.outputs, len(slab)):
            dense = slab[: start + form.outputs - first]
            unpack(matrices, dense, first_row=first)
            multiply(dense, first)


def unpack(matrices: Matrices, out: Tensor, *, first_row: int = 0, wanted: Tensor | None = None) -> None:
    """The rows in `wanted`, or else those from `first_row` on, all of one matrix."""
    tile_n, tile_k = 16, 256
    unpack_rows[(cdiv(len(out), tile_n), cdiv(matrices.form.columns, tile_k))](
        out, out.stride(0), wanted, first_row, len(out), *matrices, tile_n, tile_k
    )


def _row_tiles(form: Form, bits: int) -> Tiles:
    # Each of a program's 128 threads reads 128 bits of four outputs at a time. Short rows leave room for more outputs.
    full = 128 * 128 // bits
    columns = max(form.span, min(full, next_power_of_2(form.columns)))
    return Tiles(1, min(64, 4 * full // columns), columns)


def _tiles(form: Form, rows: int, card: Card, dtype: torch.dtype) -> Tiles:
    """A packed tile needs 128 columns: 16 words, the least that tensor cores take."""
    if not card.has_tensor_cores_for(dtype):
        return Tiles(16, 64, 128 if form.bits else 32, stages=2)
    if not form.bits:
        return Tiles(16, 64, 128) if rows <= 16 else Tiles(64, 128, 64)
    if rows <= 64 or card.capability[0] in (10, 11):  # those keep operands in a tensor memory that holds no more
        return Tiles(16, 64, 256) if rows <= 16 else Tiles(64, 64, 128)
    return Tiles(128, 128, 128, warps=8, stages=3 if card.shared_memory > 2**17 else 2)
