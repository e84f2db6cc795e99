"""Norm, rotary and activation: one program for each token, computing in float32."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    x, x_token_stride, x_head_stride, out, out_token_stride, out_head_stride, residual, residual_stride, weight, eps,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr,
):  # fmt: skip
    """With a residual, x is first added to it, and the sum is normalized as it was stored."""
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    real = (heads < HEADS) & (columns < WIDTH)
    values = tl.load(x + token * x_token_stride + heads * x_head_stride + columns, real, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    if residual is not None:
        stream = residual + token * residual_stride + columns
        summed = (values + tl.load(stream, real, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(stream, summed, real)
        values = summed.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    tl.store(out + token * out_token_stride + heads * out_head_stride + columns, values * gains, real)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def rotary(
    query, query_token_stride, query_head_stride, key, key_token_stride, key_head_stride,
    positions, cos_sin, cos_sin_stride,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr,
    HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * cos_sin_stride + dims
    cos, sin = tl.load(angles, dims < HALF), tl.load(angles + HALF, dims < HALF)
    if tl.program_id(1) == 0:
        queries = query + token * query_token_stride + heads * query_head_stride + dims
        _rotate(queries, (heads < QUERY_HEADS) & (dims < HALF), cos, sin, HALF)
    else:
        keys = key + token * key_token_stride + heads * key_head_stride + dims
        _rotate(keys, (heads < KEY_HEADS) & (dims < HALF), cos, sin, HALF)


@triton.jit
def _rotate(halves, real, cos, sin, HALF: tl.constexpr):
    first, second = tl.load(halves, real).to(tl.float32), tl.load(halves + HALF, real).to(tl.float32)
    tl.store(halves, first * cos - second * sin, real)
    tl.store(halves + HALF, second * cos + first * sin, real)


@triton.jit
def gated_activation(
    gate, gate_stride, up, up_stride, out, out_stride,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates = tl.load(gate + token * gate_stride + columns, columns < WIDTH).to(tl.float32)
    ups = tl.load(up + token * up_stride + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * out_stride + columns, activate(gates, ACTIVATION) * ups, columns < WIDTH)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        share = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        share = 1 / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))  # (1 + tanh(y)) / 2 = sigmoid(2y)
    return x * share
