"""Captured steps go through one decode wrapper for each size, and all others through the prefill wrapper."""

import math
from importlib import metadata
from typing import Any

import numpy as np
import torch
from core_engine.plugin import AttentionBackend, AttentionBatch, AttentionSpec, IntArray, LibraryCall
from packaging.version import Version
from torch import Tensor

new_prefill = LibraryCall(
    "flashinfer:BatchPrefillWithPagedKVCacheWrapper", keywords=("float_workspace_buffer", "kv_layout", "backend")
)
plan_prefill = LibraryCall(
    "flashinfer:BatchPrefillWithPagedKVCacheWrapper.plan",
    positional=1,
    keywords=(
        "qo_indptr",
        "paged_kv_indptr",
        "paged_kv_indices",
        "paged_kv_last_page_len",
        "head_dim_qk",
        "causal",
        "num_qo_heads",
        "num_kv_heads",
        "page_size",
        "sm_scale",
        "window_left",
        "logits_soft_cap",
        "q_data_type",
        "kv_data_type",
    ),
)
run_prefill = LibraryCall(
    "flashinfer:BatchPrefillWithPagedKVCacheWrapper.run",
    positional=1,
    keywords=("q", "paged_kv_cache", "out", "return_lse"),
)
new_decode = LibraryCall(
    "flashinfer:BatchDecodeWithPagedKVCacheWrapper",
    keywords=(
        "float_workspace_buffer",
        "kv_layout",
        "backend",
        "use_cuda_graph",
        "use_tensor_cores",
        "paged_kv_indptr_buffer",
        "paged_kv_indices_buffer",
        "paged_kv_last_page_len_buffer",
    ),
)
plan_decode = LibraryCall(
    "flashinfer:BatchDecodeWithPagedKVCacheWrapper.plan",
    positional=1,
    keywords=(
        "indptr",
        "indices",
        "last_page_len",
        "head_dim",
        "num_qo_heads",
        "num_kv_heads",
        "page_size",
        "sm_scale",
        "window_left",
        "logits_soft_cap",
        "q_data_type",
        "kv_data_type",
    ),
)
run_decode = LibraryCall(
    "flashinfer:BatchDecodeWithPagedKVCacheWrapper.run",
    positional=1,
    keywords=("q", "paged_kv_cache", "out", "return_lse"),
)

HEAD_DIMS = (64, 128, 256, 512)
WIDE_HEADS_SINCE = Version("0.6.15")
"""The first release whose fa2 kernels take heads of 512 on Ampere."""


class FlashInferAttention(AttentionBackend):
    def __init__(self, *, spec: AttentionSpec) -> None:
        super().__init__(spec=spec)
        self._dtype = getattr(torch, spec.dtype)
        self._workspace = torch.zeros(_workspace_bytes(spec), dtype=torch.uint8, device=spec.device)
        self._slots = torch.zeros(spec.max_tokens, dtype=torch.int64, device=spec.device)
        self._captured_pages = self._integers(spec.max_sequences * -(-spec.max_sequence_length // spec.block_size))
        self._prefill = new_prefill(float_workspace_buffer=self._workspace, kv_layout="NHD", backend="fa2")
        self._decoders: dict[int, Any] = {}
        self._last_plan = torch.cuda.Event()
        self._settings = {
            "num_qo_heads": spec.num_heads,
            "num_kv_heads": spec.num_kv_heads,
            "page_size": spec.block_size,
            "sm_scale": spec.scale,
            "window_left": -1 if spec.sliding_window is None else spec.sliding_window - 1,
            "logits_soft_cap": spec.soft_cap,
            "q_data_type": self._dtype,
            "kv_data_type": self._dtype,
        }

    @classmethod
    def unsupported(cls, *, spec: AttentionSpec) -> list[str]:
        reasons = []
        if spec.dtype == "float32" or spec.activation_dtype != spec.dtype:
            reasons.append(f"it needs bfloat16 or float16 throughout, not {spec.activation_dtype} activations")
        if spec.head_dim not in HEAD_DIMS:
            reasons.append(f"it needs a head size of 64, 128, 256 or 512, not {spec.head_dim}")
        if spec.head_dim == 512 and (release := _release()) and release < WIDE_HEADS_SINCE:
            reasons.append(f"a head size of 512 needs flashinfer-python {WIDE_HEADS_SINCE} or later, not {release}")
        return reasons + (_beyond_the_card(spec) if torch.cuda.is_available() else [])

    def allocate_cache(self, *, num_blocks: int) -> Tensor:
        spec = self.spec
        shape = (2, num_blocks, spec.block_size, spec.num_kv_heads, spec.head_dim)
        return torch.empty(shape, dtype=self._dtype, device=spec.device)

    def copy_blocks(self, *, cache: Tensor, sources: IntArray, targets: IntArray) -> None:
        source, target = _pinned(np.stack([sources, targets])).to(cache.device, non_blocking=True)
        cache[:, target] = cache[:, source]

    def plan(self, *, batch: AttentionBatch) -> None:
        starts, pages, last_lengths = map(_pinned, _visible_pages(self.spec, batch))
        # FlashInfer would wait for the whole previous step if it copied the pages from the host itself.
        pages = pages.to(self.spec.device, non_blocking=True)
        self._slots[: len(batch.slots)].copy_(_pinned(batch.slots.astype(np.int64)), non_blocking=True)
        # A wrapper plans into one pinned buffer, which the device may not have read yet.
        self._last_plan.synchronize()
        if batch.captured:
            self._wrapper, self._run = self._decoder(len(last_lengths)), run_decode
            plan_decode(
                self._wrapper,
                indptr=starts,
                indices=pages,
                last_page_len=last_lengths,
                head_dim=self.spec.head_dim,
                **self._settings,
            )
        else:
            self._wrapper, self._run = self._prefill, run_prefill
            plan_prefill(
                self._wrapper,
                qo_indptr=_pinned(batch.query_starts),
                paged_kv_indptr=starts,
                paged_kv_indices=pages,
                paged_kv_last_page_len=last_lengths,
                head_dim_qk=self.spec.head_dim,
                causal=True,
                **self._settings,
            )
        self._last_plan.record()

    def run(
        self, *, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        keys, values = cache
        keys.flatten(0, 1).index_copy_(0, self._slots[: len(key)], key)
        values.flatten(0, 1).index_copy_(0, self._slots[: len(key)], value)
        # The kernels take no strides for their output.
        result = out if out.is_contiguous() else out.new_empty(out.shape)
        returned = self._run(
            self._wrapper, q=query.contiguous(), paged_kv_cache=(keys, values), out=result, return_lse=sinks is not None
        )
        if sinks is not None:
            # The fa2 kernels ignore or refuse `sinks=`. They give the softmax's sum, as a logarithm in base 2, and
            # from that follows the share that a sink leaves to the keys.
            result.mul_((returned[1] * math.log(2) - sinks).sigmoid_()[..., None])
        if result is not out:
            out.copy_(result)

    def _decoder(self, sequences: int) -> Any:
        if sequences not in self._decoders:
            self._decoders[sequences] = new_decode(
                float_workspace_buffer=self._workspace,
                kv_layout="NHD",
                backend="fa2",
                use_cuda_graph=True,
                use_tensor_cores=True,  # takes any GQA group, and shares the prefill wrapper's compiled module
                paged_kv_indptr_buffer=self._integers(sequences + 1),
                paged_kv_indices_buffer=self._captured_pages,
                paged_kv_last_page_len_buffer=self._integers(sequences),
            )
        return self._decoders[sequences]

    def _integers(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.spec.device)


def _release() -> Version | None:
    found = next(iter(metadata.distributions(name="flashinfer-python")), None)
    return None if found is None else Version(found.version)


def _beyond_the_card(spec: AttentionSpec) -> list[str]:
    found = torch.cuda.get_device_capability(spec.device)
    needs = {"it": (7, 5)}
    if spec.dtype == "bfloat16":
        needs["bfloat16"] = (8, 0)
    if spec.head_dim == 512:
        needs["a head size of 512"] = (8, 0)
    return [
        f"{what} needs compute capability {least[0]}.{least[1]} or later, and the card has {found[0]}.{found[1]}"
        for what, least in needs.items()
        if found < least
    ]


def _visible_pages(spec: AttentionSpec, batch: AttentionBatch) -> tuple[IntArray, IntArray, IntArray]:
    """Where each sequence's pages start, the pages from its window's on, and how full each last page is.

    FlashInfer aligns queries with the end of a sequence, so leaving out the pages behind the window changes nothing.
    """
    lengths = batch.sequence_lengths
    first_queries = lengths - np.diff(batch.query_starts)
    first = np.maximum(first_queries - (spec.sliding_window or spec.max_sequence_length) + 1, 0) // spec.block_size
    last, last_offsets = np.divmod(lengths - 1, spec.block_size)
    columns = np.arange(batch.block_tables.shape[1])
    pages = batch.block_tables[(columns >= first[:, None]) & (columns <= last[:, None])]
    return np.append(0, np.cumsum(last - first + 1)).astype(np.int32), pages, last_offsets + 1


def _workspace_bytes(spec: AttentionSpec) -> int:
    """Room for the partial results of split sequences: FlashInfer keeps a tile of float32 rows for each program."""
    group = spec.num_heads // spec.num_kv_heads
    programs = 2 * torch.cuda.get_device_properties(spec.device).multi_processor_count // spec.num_kv_heads
    prefill_rows = programs * 128
    decode_rows = spec.max_sequences * (group + (16 if group <= 16 else 128))
    return 4 * spec.num_heads * max(prefill_rows, decode_rows) * (spec.head_dim + 1) + 4096


def _pinned(array: np.ndarray[Any, Any]) -> Tensor:
    """torch reuses pinned memory only after the copies that read it, so this is safe beside a running step."""
    return torch.from_numpy(array).contiguous().pin_memory()
