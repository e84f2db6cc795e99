"""FlashInfer needs a GPU, so these tests use a STAND-IN for it: they check the plugin's tables, not the library."""

import math
import re
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from core_engine.plugin import AttentionSpec, LibraryCall
from core_engine.registry import discover
from core_engine.testing.kit import check_subject
from core_engine.testing.subject import Subject
from engine_flashinfer import attention, core_engine_attention
from packaging.version import Version


class StandInPrefill:
    def __init__(self, float_workspace_buffer, kv_layout, backend):
        assert kv_layout == "NHD"

    def plan(self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, causal, **settings):
        self.tables = qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        assert causal and all(table.dtype == torch.int32 for table in self.tables)
        self.settings = SimpleNamespace(**settings)

    def run(self, q, paged_kv_cache, out, return_lse):
        settings, (rows, starts, pages, last_lengths) = self.settings, self.tables
        assert (q.dtype, paged_kv_cache[0].dtype) == (settings.q_data_type, settings.kv_data_type)
        assert out.is_contiguous() and rows[-1] == len(q)
        log_sums = torch.empty(q.shape[:2])
        for (first, stop), (start, end), last in zip(pairwise(rows), pairwise(starts), last_lengths, strict=True):
            length = (end - start - 1) * settings.page_size + last
            left = length if settings.window_left < 0 else settings.window_left
            keys = torch.arange(max(0, length - (stop - first) - left), length)
            group = settings.num_qo_heads // settings.num_kv_heads
            k, v = (c[pages[start:end]].flatten(0, 1)[keys].float().repeat_interleave(group, 1) for c in paged_kv_cache)
            scores = torch.einsum("qhd,khd->hqk", q[first:stop].float(), k) * settings.sm_scale
            if cap := settings.logits_soft_cap:
                scores = cap * torch.tanh(scores / cap)
            behind = keys[first - stop :, None] - keys
            scores = scores.masked_fill((behind < 0) | (behind > left), -torch.inf)
            out[first:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
            log_sums[first:stop] = scores.logsumexp(-1).T / math.log(2)
        return (out, log_sums) if return_lse else out


class StandInDecode(StandInPrefill):
    """As under graphs, it has one batch size and reads only the buffers that it was built with."""

    def __init__(self, float_workspace_buffer, kv_layout, backend, use_cuda_graph, use_tensor_cores, **buffers):
        assert use_cuda_graph
        self.buffers = [buffers[f"paged_kv_{name}_buffer"] for name in ("indptr", "indices", "last_page_len")]

    def plan(self, indptr, indices, last_page_len, **settings):
        starts, pages, last_lengths = self.buffers
        assert len(last_page_len) == len(last_lengths)
        assert indptr.dtype == indices.dtype == last_page_len.dtype == torch.int32
        starts[:], pages[: len(indices)], last_lengths[:] = indptr, indices, last_page_len
        super().plan(torch.arange(len(starts), dtype=torch.int32), *self.buffers, causal=True, **settings)


@pytest.fixture
def stand_in(monkeypatch):
    library = SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=StandInPrefill, BatchDecodeWithPagedKVCacheWrapper=StandInDecode
    )
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    for name, call in vars(attention).items():
        if isinstance(call, LibraryCall):  # each remembers the function that it found
            monkeypatch.setattr(attention, name, replace(call))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.cuda, "Event", Mock)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(multi_processor_count=1))


def test_the_backend_conforms_through_a_stand_in_for_flashinfer(stand_in):
    subject = Subject(
        registry=discover(),
        descriptor=replace(core_engine_attention()[0], devices=("cpu",)),
        implementation=attention.FlashInferAttention,
        device="cpu",
        dtypes=("float16",),
        activation_dtype="float16",
    )
    report = check_subject("attention", subject)
    assert report.passed, str(report)
    skipped = [result.detail for result in report.results if result.status == "skipped"]
    assert all(
        "head size" in reason or re.search("(8_kv_cache|bidirectional) is not claimed", reason) for reason in skipped
    )


@pytest.mark.parametrize(
    ("capability", "release", "dtype", "head_dim", "refusal"),
    [
        ((7, 5), "0.5.0", "float16", 256, None),
        ((8, 0), "0.6.15", "bfloat16", 512, None),
        ((9, 0), "0.7.8", "float32", 64, "not float32"),
        ((9, 0), "0.7.8", "float16", 576, "not 576"),
        ((7, 0), "0.7.8", "float16", 64, "it needs compute capability 7.5 or later, and the card has 7.0"),
        ((7, 5), "0.7.8", "bfloat16", 64, "bfloat16 needs compute capability 8.0"),
        ((7, 5), "0.7.8", "float16", 512, "512 needs compute capability 8.0"),
        ((9, 0), "0.6.14", "float16", 512, "512 needs flashinfer-python 0.6.15"),
    ],
)
def test_what_the_card_or_the_release_lacks_is_refused(monkeypatch, capability, release, dtype, head_dim, refusal):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(attention, "_release", lambda: Version(release))
    shape = {"num_heads": 2, "num_kv_heads": 2, "head_dim": head_dim, "scale": 1.0, "block_size": 16}
    limits = {"max_sequences": 1, "max_tokens": 1, "max_sequence_length": 2}
    spec = AttentionSpec(device="cuda", dtype=dtype, activation_dtype=dtype, **shape, **limits)
    reasons = attention.FlashInferAttention.unsupported(spec=spec)
    assert [refusal in reason for reason in reasons] == ([True] if refusal else [])
