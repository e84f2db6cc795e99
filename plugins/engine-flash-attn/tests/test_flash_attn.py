"""flash-attn needs a GPU, so these tests use a STAND-IN for it: they check the plugin's tables, not the library."""

import re
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from core_engine.plugin import AttentionSpec, LibraryCall
from core_engine.registry import discover
from core_engine.testing.kit import check_subject
from core_engine.testing.subject import Subject
from engine_flash_attn import attention, core_engine_attention

TILE = 64


def one_sequence(q, k_cache, v_cache, table, length, softmax_scale, causal, window_size, softcap):
    """Like the library, it reads from the start of the tile in which the window begins."""
    assert causal and k_cache.shape[1] % 256 == 0 and table.dtype == length.dtype == torch.int32
    left = length if window_size[0] < 0 else window_size[0]
    keys = torch.arange(max(0, length - len(q) - left) // TILE * TILE, length)
    group = q.shape[1] // k_cache.shape[2]
    k, v = (cache[table].flatten(0, 1)[keys].float().repeat_interleave(group, 1) for cache in (k_cache, v_cache))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * softmax_scale
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    behind = keys[-len(q) :, None] - keys
    scores = scores.masked_fill((behind < 0) | (behind > left), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype), scores.logsumexp(-1)


def stand_in_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, **settings):
    assert cu_seqlens_q.dtype == torch.int32 and settings.pop("return_attn_probs")
    assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= cu_seqlens_k.diff().max()
    sequences = zip(pairwise(cu_seqlens_q), block_table, cu_seqlens_k.diff(), strict=True)
    found = [one_sequence(q[a:b], k, v, table, length, **settings) for (a, b), table, length in sequences]
    return torch.cat([result for result, _ in found]), torch.cat([log_sums for _, log_sums in found], dim=1), None


def stand_in_with_kvcache(q, k_cache, v_cache, cache_seqlens, block_table, **settings):
    assert settings.pop("return_softmax_lse")
    sequences = zip(q, block_table, cache_seqlens, strict=True)
    found = [one_sequence(rows, k_cache, v_cache, *where, **settings) for rows, *where in sequences]
    return tuple(map(torch.stack, zip(*found, strict=True)))


@pytest.fixture
def stand_in(monkeypatch):
    library = SimpleNamespace(flash_attn_varlen_func=stand_in_varlen, flash_attn_with_kvcache=stand_in_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    for name, call in vars(attention).items():
        if isinstance(call, LibraryCall):  # each remembers the function that it found
            monkeypatch.setattr(attention, name, replace(call))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)


def test_the_backend_conforms_through_a_stand_in_for_flash_attn(stand_in):
    subject = Subject(
        registry=discover(),
        descriptor=replace(core_engine_attention()[0], devices=("cpu",)),
        implementation=attention.FlashAttention,
        device="cpu",
        dtypes=("float16",),
        activation_dtype="float16",
    )
    report = check_subject("attention", subject)
    assert report.passed, str(report)
    skipped = [result.detail for result in report.results if result.status == "skipped"]
    assert all(
        "a multiple of" in reason or re.search("(8_kv_cache|bidirectional) is not claimed", reason)
        for reason in skipped
    )


def spec_on(monkeypatch, capability, block_size):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    shape = {"num_heads": 2, "num_kv_heads": 2, "head_dim": 64, "scale": 1.0, "block_size": block_size}
    limits = {"max_sequences": 1, "max_tokens": 1, "max_sequence_length": 2}
    return AttentionSpec(device="cuda", dtype="float16", activation_dtype="float16", **shape, **limits)


def test_a_card_before_ampere_is_refused(monkeypatch):
    [reason] = attention.FlashAttention.unsupported(spec=spec_on(monkeypatch, (7, 5), 256))
    assert "8.0" in reason and "has 7.5" in reason


def test_it_sets_its_own_block_size_and_refuses_a_smaller_one(monkeypatch):
    backend, spec = attention.FlashAttention, spec_on(monkeypatch, (8, 0), 16)
    assert backend.unsupported(spec=spec) == ["it needs a block size that is a multiple of 256, not 16"]
    assert backend.unsupported(spec=replace(spec, block_size=backend.default_block_size())) == []
