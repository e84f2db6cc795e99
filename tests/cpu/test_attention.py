from itertools import pairwise

import numpy as np
import pytest
import torch
from core_engine_builtin.cpu.attention import CpuAttention
from core_engine_builtin.reference.attention import ReferenceAttention

from tests.cpu.backends import INTEGER_SETS, attention, batch, output, relative_error, threads

LENGTH = 540
"""Reaches into a third span of keys."""

SETTINGS = {
    "plain": {},
    "small blocks": {"block_size": 4, "num_heads": 2, "head_dim": 7, "dtype": "bfloat16"},
    "window": {"sliding_window": 37, "block_size": 32, "head_dim": 80, "dtype": "bfloat16"},
    "wide window, odd blocks": {"sliding_window": 300, "block_size": 5, "num_heads": 2, "dtype": "float16"},
    "negative scale": {"scale": -0.3, "num_heads": 2},
    "soft cap, one key head": {"soft_cap": 1.5, "num_heads": 14, "num_kv_heads": 1, "dtype": "float16"},
    "sinks": {"sinks": True},
    "sinks, window, soft cap": {"sinks": True, "sliding_window": 37, "soft_cap": 1.5, "dtype": "bfloat16"},
    "int8": {"byte_cache": "int8", "head_dim": 40},
    "int8, window, odd blocks": {"byte_cache": "int8", "sliding_window": 37, "block_size": 5, "num_heads": 2},
    "fp8, window": {"byte_cache": "fp8_e4m3", "sliding_window": 300, "soft_cap": 1.5},
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def tokens(spec, count=LENGTH):
    return torch.randn(count, spec.num_heads + 2 * spec.num_kv_heads, spec.head_dim)


def step(backend, cache, pieces, rows, sinks=None):
    spec = backend.spec
    if spec.sinks and sinks is None:
        sinks = torch.linspace(-2, 8, spec.num_heads)
    query, key, value = rows.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
    out = output(*query.shape)
    backend.plan(batch=batch(spec.block_size, pieces))
    backend.run(query=query, key=key, value=value, cache=cache, out=out, sinks=sinks)
    return out


def poisoned_cache(backend):
    """A cache full of NaN, and a table of shuffled blocks that leaves block 1 free."""
    size = backend.spec.block_size
    blocks = LENGTH // size + 3
    cache = backend.allocate_cache(num_blocks=blocks)
    step(backend, cache, [([0], range(size))], tokens(backend.spec, size) * torch.nan)
    backend.copy_blocks(
        cache=cache, sources=np.zeros(blocks - 1, np.int32), targets=np.arange(1, blocks, dtype=np.int32)
    )
    return cache, (torch.randperm(blocks - 2) + 2).tolist()


def in_chunks(backend, rows, cuts):
    """Each chunk comes after a stranger's token, and blocks behind the window are released."""
    spec, (cache, table), outputs = backend.spec, poisoned_cache(backend), []
    for start, stop in pairwise([0, *cuts, LENGTH]):
        released = max(0, start + 1 - (spec.sliding_window or LENGTH)) // spec.block_size
        pieces = [([1], range(1)), ([0] * released + table[released:], range(start, stop))]
        outputs.append(step(backend, cache, pieces, torch.cat([tokens(spec, 1), rows[start:stop]]))[1:])
    return torch.cat(outputs)


@each_setting
def test_attention_matches_the_reference_in_a_cache_full_of_nan(isa, settings):
    backend = attention(**settings)
    rows, cuts = tokens(backend.spec), [1, 100, 530, 531]
    tolerance = 0.02 if (isa, backend.spec.dtype) == ("avx512_bf16", "bfloat16") else 1e-5
    if isa in INTEGER_SETS and "dtype" in settings:  # its integers are finer than either 16-bit float
        settings, tolerance = settings | {"dtype": "float32"}, 1e-3
    with threads(1):
        expected = in_chunks(attention(ReferenceAttention, **settings), rows, cuts)
    assert relative_error(in_chunks(backend, rows, cuts), expected) < tolerance


@each_setting
def test_a_query_has_the_same_bits_in_any_chunk_on_any_threads(isa, settings):
    backend = attention(**settings)
    rows = tokens(backend.spec)
    whole = in_chunks(backend, rows, [])
    for count, cuts in [
        (1, [7, 8, 250, 263, 539]),
        (3, [1, 2, 33, 255, 256, 257, 258, 300, 510, 514, *range(530, 540)]),
    ]:
        with threads(count):
            assert in_chunks(backend, rows, cuts).equal(whole)


@each_setting
def test_a_copied_block_continues_its_sequence(settings):
    backend = attention(**settings)
    size, (cache, table) = backend.spec.block_size, poisoned_cache(backend)
    rows, last = tokens(backend.spec, size + 3), range(size + 2, size + 3)
    step(backend, cache, [(table, range(size + 2))], rows[:-1])
    backend.copy_blocks(cache=cache, sources=np.array([table[1]], np.int32), targets=np.array([1], np.int32))
    original, fork = step(backend, cache, [(table, last), ([table[0], 1], last)], rows[[-1, -1]])
    assert fork.equal(original)


def test_a_sink_far_below_the_scores_changes_nothing_and_one_far_above_takes_everything(isa):
    backend, pieces = attention(), [([1], range(9))]
    cache, rows = backend.allocate_cache(num_blocks=2), tokens(backend.spec, 9)
    sinks = torch.tensor([-torch.inf, -1e30, -200, 200, 1e30, torch.inf])
    found, without = step(backend, cache, pieces, rows, sinks), step(backend, cache, pieces, rows)
    assert found[:, :3].equal(without[:, :3])
    assert not found[:, 3:].any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_cache_rounds_as_torch_does(isa, dtype):
    backend = attention(dtype=dtype, num_heads=1, num_kv_heads=1, head_dim=1024)
    ties = 1 + torch.arange(24) * torch.finfo(getattr(torch, dtype)).eps / 2
    rows = torch.zeros(1, 3, 1024)
    rows[0, 2] = torch.cat([ties, torch.randn(998) * torch.logspace(-9, 4, 998), torch.tensor([65519.0, -7e4])])
    out = step(backend, backend.allocate_cache(num_blocks=2), [([1], range(1))], rows)
    if isa in INTEGER_SETS:
        assert (out[0, 0] - rows[0, 2]).abs().max() < 7e4 / 8191 * 0.501
    else:
        assert out[0, 0].equal(rows[0, 2].to(getattr(torch, dtype)).float())


def error_of_16_bits(rows, kind, **shape):
    def attend(kind, dtype):
        backend = attention(kind, dtype=dtype, num_heads=1, num_kv_heads=1, head_dim=rows.shape[2], **shape)
        return step(backend, backend.allocate_cache(num_blocks=20), [(range(1, 20), range(len(rows)))], rows)

    return relative_error(attend(kind, "bfloat16"), attend(ReferenceAttention, "float32"))


@pytest.mark.parametrize("isa", INTEGER_SETS, indirect=True)
@pytest.mark.parametrize("head_dim", [1, 17, 1024])
@pytest.mark.parametrize("sign", [1, -1])
def test_integer_sums_do_not_overflow_where_every_product_is_the_largest(isa, head_dim, sign):
    rows = torch.ones(300, 3, head_dim) * torch.tensor([1, sign, sign])[:, None]
    rows[256:, 1:] *= 0.5  # so that a wrong score would show
    assert error_of_16_bits(rows, CpuAttention, scale=2 / head_dim) < 1e-3


@pytest.mark.parametrize("isa", INTEGER_SETS, indirect=True)
@pytest.mark.parametrize("outlier", [1, 10, 100])
def test_integer_attention_is_closer_than_bfloat16_with_outliers_and_a_sink(isa, outlier):
    rows = torch.randn(300, 3, 128)
    rows[:, 0, 3] *= outlier**0.5
    rows[:, 1:, 70] += outlier
    rows[:, 0, 0], rows[0, 1, 0] = 4, 20
    assert error_of_16_bits(rows, CpuAttention, scale=0.09) < error_of_16_bits(rows, ReferenceAttention, scale=0.09) / 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("head", "bad"), [(0, torch.nan), (1, torch.nan), (2, torch.nan), (2, torch.inf)])
def test_a_number_that_is_not_finite_survives(isa, dtype, head, bad):
    backend, rows = attention(dtype=dtype, num_heads=1, num_kv_heads=1), torch.randn(5, 3, 24)
    rows[4, head, 23] = bad
    assert not step(backend, backend.allocate_cache(num_blocks=2), [([1], range(5))], rows)[4].isfinite().all()


def test_a_cache_of_many_huge_pages_keeps_its_contents_as_it_grows():
    backend = attention()
    cache, rows = backend.allocate_cache(num_blocks=1500), tokens(backend.spec, 5)
    expected = step(backend, cache, [([1], range(5))], rows)[-1:]
    for block in [*range(2, 1500, 120), 1499]:
        backend.copy_blocks(cache=cache, sources=np.array([1], np.int32), targets=np.array([block], np.int32))
        assert step(backend, cache, [([block], range(4, 5))], rows[-1:]).equal(expected)


@pytest.mark.parametrize("kind", ["int8", "fp8_e4m3"])
def test_a_cache_of_bytes_is_about_half_the_size_and_rounds_as_torch_does(isa, kind):
    shape = {"dtype": "bfloat16", "num_heads": 1, "num_kv_heads": 1, "head_dim": 1024}
    backend, rows = attention(byte_cache=kind, **shape), torch.zeros(1, 3, 1024)
    assert backend.bytes_per_block() == 2 * 16 * (1024 + 4) < 0.51 * attention(**shape).bytes_per_block()
    value = torch.randn(1024).clamp(-1, 1) * torch.logspace(-5, 2, 1024)
    value[:65] = torch.cat([torch.tensor([-127 if kind == "int8" else -448]), torch.arange(64) / 2])
    rows[0, 2] = value
    cache = backend.allocate_cache(num_blocks=2)
    expected = value.round() if kind == "int8" else value.to(torch.float8_e4m3fn).float()
    assert step(backend, cache, [([1], range(1))], rows)[0, 0].equal(expected)
    for head, bad in (1, torch.nan), (2, torch.nan), (2, torch.inf):
        spoilt = rows.clone()
        spoilt[0, head, 70] = bad
        assert step(backend, cache, [([1], range(1))], spoilt).isnan().all()
