"""A short comparison of an attention backend with the reference, before any weight is read."""

import numpy as np
import torch
from torch import Tensor

from core_engine.contracts.attention import AttentionBackend, AttentionBatch, AttentionSpec
from core_engine.contracts.errors import SelfTestError

_PROMPT_TOKENS = 21
_REMEDY = "reinstall its library for this device, or choose another with --attention-backend"


def check_attention(backend: type[AttentionBackend], reference: type[AttentionBackend], spec: AttentionSpec) -> None:
    expected = _prompt_then_decode(reference, spec)
    failed = f"the attention backend {backend.__name__} failed its self-test on {spec.device}"
    try:
        found = _prompt_then_decode(backend, spec)
    except Exception as error:
        raise SelfTestError(f"{failed}: {type(error).__name__}: {error}\n  fix: {_REMEDY}") from error
    tolerance = 5e-3 if spec.dtype == "float32" else 5e-2
    if not torch.allclose(found, expected, atol=tolerance, rtol=tolerance):
        difference = (found - expected).abs().max()
        raise SelfTestError(f"{failed}: it differs from the reference by {difference:.3g}\n  fix: {_REMEDY}")


def _prompt_then_decode(kind: type[AttentionBackend], spec: AttentionSpec) -> Tensor:
    prompt = min(_PROMPT_TOKENS, spec.max_tokens, spec.max_sequence_length - 1)
    table = np.arange(prompt // spec.block_size + 1, 0, -1, dtype=np.int32).copy()
    backend, generator = kind(spec=spec), torch.Generator().manual_seed(0)
    cache = backend.allocate_cache(num_blocks=len(table) + 1)
    heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
    results = []
    sinks = {"sinks": torch.linspace(-2, 2, spec.num_heads, device=spec.device)} if spec.sinks else {}
    for start, stop in ((0, prompt), (prompt, prompt + 1)):
        positions = np.arange(start, stop, dtype=np.int32)
        batch = AttentionBatch(
            query_starts=np.array([0, stop - start], dtype=np.int32),
            sequence_lengths=np.array([stop], dtype=np.int32),
            block_tables=table[None],
            slots=table[positions // spec.block_size] * spec.block_size + positions % spec.block_size,
            last_visible=positions.clip(min=(stop - 1) // 2) if spec.bidirectional else None,
        )
        inputs = torch.randn(stop - start, sum(heads), spec.head_dim, generator=generator, dtype=torch.float32)
        query, key, value = inputs.to(spec.device, getattr(torch, spec.activation_dtype)).split(heads, dim=1)
        out = query.new_zeros(query.shape)
        backend.plan(batch=batch)
        backend.run(query=query, key=key, value=value, cache=cache, out=out, **sinks)
        results.append(out.float().cpu())
    return torch.cat(results)
