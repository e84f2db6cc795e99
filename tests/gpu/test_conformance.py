import numpy as np
import pytest
import torch
from core_engine.plugin import AttentionBatch, AttentionSpec
from core_engine.registry import discover
from core_engine.testing import assert_conforms, attention, check, kernels
from core_engine.testing.cases import Skipped, run_cases
from core_engine.testing.subject import Subject

SHARES = [("attention:triton", share, 2) for share in range(2)] + [("kernels:triton", share, 6) for share in range(6)]
"""Compiling takes most of the time, so the cases are dealt out to tests that can run side by side."""


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("plugin", "share", "shares"), SHARES)
def test_the_triton_backends_conform(device, plugin, share, shares, dtype):
    if device == "cpu" and dtype == "bfloat16":
        pytest.skip("Triton's interpreter cannot compute in bfloat16")
    (kind, name), registry = plugin.split(":"), discover()
    subject = Subject(
        registry=registry,
        descriptor=registry.descriptor(kind, name),
        implementation=registry.load(kind, name),
        device=device,
        dtypes=(dtype,),
        activation_dtype=dtype,
    )
    if dtype == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        with pytest.raises(Skipped, match="bfloat16"):
            next({"attention": attention, "kernels": kernels}[kind].cases(subject)).run()
        return
    cases = list({"attention": attention, "kernels": kernels}[kind].cases(subject))
    results = list(run_cases(cases[len(cases) * share // shares : len(cases) * (share + 1) // shares]))
    others = [result for result in results if result.status != "passed"]
    assert len(others) < len(results)
    assert "\n".join(str(result) for result in others if not result.detail.endswith("_kv_cache is not claimed")) == ""


@pytest.mark.parametrize("plugin", ["worker:cuda"])
def test_the_worker_conforms(card, plugin):
    """The case of collectives starts two ranks, each on a card of its own."""
    for match in [""] if torch.cuda.device_count() > 1 else ["computing", "cache budget", "recording"]:
        report = check(*plugin.split(":"), device="cuda", dtype="float16", match=match)
        assert {result.status for result in report.results} == {"passed"}, str(report)


@pytest.mark.parametrize("plugin", ["attention:flashinfer", "attention:flash_attn"])
def test_the_other_plugins_conform(card, plugin):
    kind, name = plugin.split(":")
    if not discover().has(kind, name):
        pytest.skip("the plugin is not installed")
    assert_conforms(kind, name, device="cuda", dtype="bfloat16")


def test_attention_reaches_blocks_past_two_billion_elements(device):
    shape = {"num_heads": 2, "num_kv_heads": 2, "head_dim": 64, "scale": 0.125, "block_size": 16}
    limits = {"max_sequences": 1, "max_tokens": 1, "max_sequence_length": 16}
    spec = AttentionSpec(device=device, dtype="float16", activation_dtype="float16", **shape, **limits)
    backend = discover().load("attention", "triton")(spec=spec)
    block = 2**32 // backend.bytes_per_block() + 1
    cache = backend.allocate_cache(num_blocks=block + 1)
    starts, lengths, table, slots = (np.array(a, np.int32) for a in ([0, 1], [1], [[block]], [block * 16]))
    backend.plan(batch=AttentionBatch(query_starts=starts, sequence_lengths=lengths, block_tables=table, slots=slots))
    query, key, value, out = torch.randn(4, 1, 2, 64, dtype=torch.float16, device=device)
    backend.run(query=query, key=key, value=value, cache=cache, out=out)
    assert out.equal(value)
    assert cache[block, 1, :, 0].equal(value[0])
