"""LoRA adapters. A program takes those of a tile's tokens that use one slot, and ends at once if none does."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def _tokens_of_slot(slots, count, TILE_M: tl.constexpr):
    tokens = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
    mine = tl.load(slots + tokens, tokens < count, 0) == tl.program_id(1) + 1
    return tokens.to(tl.int64), mine


@triton.jit(do_not_specialize=["count"])
def shrink(
    x, x_stride, slots, count, down, ranks, thin,
    PARTS: tl.constexpr, MAX_RANK: tl.constexpr, INPUTS: tl.constexpr, ARE_IDS: tl.constexpr,
    TILE_M: tl.constexpr, TILE_R: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Fills thin[token, part, rank]."""
    tokens, mine = _tokens_of_slot(slots, count, TILE_M)
    part, first_rank = tl.program_id(2) % PARTS, tl.program_id(2) // PARTS * TILE_R
    matrix = tl.program_id(1) * PARTS + part
    rank = tl.load(ranks + matrix) * tl.max(mine.to(tl.int32), 0)
    if first_rank < rank:
        own = first_rank + tl.arange(0, TILE_R)[None, :]
        rows = down + (matrix * MAX_RANK + own).to(tl.int64) * INPUTS
        if ARE_IDS:
            ids = tl.load(x + tokens, mine, 0)
            product = tl.load(rows + ids[:, None], mine[:, None] & (own < rank), 0.0).to(tl.float32)
        else:
            product = tl.full((TILE_M, TILE_R), 0.0, tl.float32)
            for first in range(0, INPUTS, TILE_K):
                inputs = first + tl.arange(0, TILE_K)
                real = inputs < INPUTS
                values = tl.load(x + tokens[:, None] * x_stride + inputs[None, :], mine[:, None] & real[None, :], 0.0)
                weights = tl.load(rows + inputs[:, None], real[:, None] & (own < rank), 0.0)
                product = tl.dot(values, weights.to(values.dtype), product, input_precision="ieee")
        tl.store(thin + (tokens[:, None] * PARTS + part) * MAX_RANK + own, product, mine[:, None] & (own < rank))


@triton.jit(do_not_specialize=["count"])
def expand(
    thin, slots, count, up, ranks, out, out_stride,
    PARTS: tl.constexpr, MAX_RANK: tl.constexpr, WIDTHS: tl.constexpr, OUTPUTS: tl.constexpr,
    TILE_M: tl.constexpr, TILE_R: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    tokens, mine = _tokens_of_slot(slots, count, TILE_M)
    part, first, end = tl.program_id(2) % PARTS, tl.program_id(2) // PARTS * TILE_N, tl.program_id(2) * 0
    for other in tl.static_range(PARTS):
        first += (other < part).to(tl.int32) * WIDTHS[other]
        end += (other <= part).to(tl.int32) * WIDTHS[other]
    rank = tl.load(ranks + tl.program_id(1) * PARTS + part) * tl.max(mine.to(tl.int32), 0) * (first < end).to(tl.int32)
    if rank > 0:
        outputs = first + tl.arange(0, TILE_N)[None, :]
        product = tl.full((TILE_M, TILE_N), 0.0, tl.float32)
        for first_rank in range(0, rank, TILE_R):
            own = first_rank + tl.arange(0, TILE_R)
            thins = thin + (tokens[:, None] * PARTS + part) * MAX_RANK + own[None, :]
            values = tl.load(thins, mine[:, None] & (own < rank)[None, :], 0.0).to(out.dtype.element_ty)
            rows = up + (tl.program_id(1) * MAX_RANK + own).to(tl.int64)[:, None] * OUTPUTS
            weights = tl.load(rows + outputs, (own < rank)[:, None] & (outputs < end), 0.0)
            product = tl.dot(values, weights.to(values.dtype), product, input_precision="ieee")
        sums, written = out + tokens[:, None] * out_stride + outputs, mine[:, None] & (outputs < end)
        tl.store(sums, tl.load(sums, written).to(tl.float32) + product, written)
