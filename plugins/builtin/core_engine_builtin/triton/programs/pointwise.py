"""Norms, rotary and functions of single elements: one program for each token, computing in float32."""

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
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, ONE_GATE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates = tl.load(gate + token * gate_stride + (0 * columns if ONE_GATE else columns), columns < WIDTH).to(tl.float32)
    ups = tl.load(up + token * up_stride + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * out_stride + columns, _activate(gates, ACTIVATION) * ups, columns < WIDTH)


@triton.jit
def scale_add(x, x_stride, addend, addend_stride, out, out_stride, factor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(x + token * x_stride + columns, columns < WIDTH).to(tl.float32) * factor
    if addend is not None:
        values += tl.load(addend + token * addend_stride + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + token * out_stride + columns, values, columns < WIDTH)


@triton.jit
def soft_cap(x, x_stride, cap, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = x + tl.program_id(0).to(tl.int64) * x_stride + columns
    values = tl.load(row, columns < WIDTH).to(tl.float32)
    tl.store(row, cap - 2 * cap / (tl.exp(2 * values / cap) + 1), columns < WIDTH)


@triton.jit
def combine(before, product, PART: tl.constexpr, ACTIVATION: tl.constexpr):
    """A product's result so far, given that of its parts before. ACTIVATION is a name, a limit and an alpha."""
    if ACTIVATION.name == "relu2":
        result = _activate(product, "relu") * _activate(product, "relu")
    elif PART == 0:
        result = product
    elif ACTIVATION.name == "clamped":
        gate = tl.where(before > ACTIVATION.limit, ACTIVATION.limit, before)  # unlike a minimum, these keep NaN
        up = tl.where(product > ACTIVATION.limit, ACTIVATION.limit, product)
        up = tl.where(up < -ACTIVATION.limit, -ACTIVATION.limit, up)
        result = gate * sigmoid(gate * ACTIVATION.alpha) * (up + 1)
    else:
        result = _activate(before, ACTIVATION.name) * product
    return result


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        result = x * sigmoid(x)
    elif ACTIVATION == "gelu":
        result = x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        result = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(y)) / 2 = sigmoid(2y)
    elif ACTIVATION == "sigmoid":
        result = sigmoid(x)
    elif ACTIVATION == "relu":
        result = tl.where(x < 0, 0.0, x)
    else:
        tl.static_assert(ACTIVATION == "identity")
        result = x
    return result
