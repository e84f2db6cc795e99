"""A recording holds only native calls, so a step that computes with torch must run eagerly instead."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from core_engine import LLM, SamplingParams
from core_engine.plugin import DeviceSpec
from core_engine.registry import discover
from core_engine_builtin.cpu import RECORDING
from core_engine_builtin.cpu.attention import CpuAttention
from core_engine_builtin.cpu.kernels import CpuKernels
from core_engine_builtin.cpu.recording import record
from core_engine_builtin.cpu.worker import CpuWorker

from tests.cpu.backends import kernels, recorded
from tests.model.harness import TOKENS, Driver
from tests.registry.conftest import site  # noqa: F401
from tests.testing.authoring import run_kit
from tests.tiny import tiny_checkpoint
from tests.zoo.checkpoints import build


def copy(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(source)


@cache
def scripted_copy():
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and stands for any C++ that uses torch
        return torch.jit.script(copy)


def copy_unseen_by_python(source, target):
    with torch._C.DisableTorchFunction():
        target.copy_(source)


def copy_and_swallow_errors(source, target):
    with suppress(BaseException):
        target.copy_(source)


def copy_and_wrap_errors(source, target):
    try:
        target.copy_(source)
    except BaseException as error:
        raise RuntimeError("the copy failed") from error


def _writable(array):
    if not array.flags.writeable:
        pytest.skip("this NumPy cannot write through DLPack")
    return array


COPIES = {
    "in place": copy,
    "out=": lambda source, target: torch.mul(source, 1, out=target),
    "assignment": lambda source, target: target.__setitem__(..., source),
    ".data": lambda source, target: target.data.copy_(source.data),
    ".numpy()": lambda source, target: np.copyto(target.numpy(), source.numpy()),
    "__array__": lambda source, target: np.copyto(np.asarray(target), np.asarray(source)),
    "DLPack": lambda source, target: np.copyto(_writable(np.from_dlpack(target)), np.from_dlpack(source)),
    "an operator": lambda source, target: torch.ops.aten.copy_(target, source),
    "TorchScript": lambda source, target: scripted_copy()(source, target),
    "with overrides off": copy_unseen_by_python,
    "errors swallowed": copy_and_swallow_errors,
    "errors wrapped": copy_and_wrap_errors,
}
READS = {
    ".item()": lambda table, index: table[index.item(), None],
    ".tolist()": lambda table, index: table[index.tolist(), None],
    "a condition": lambda table, index: table[2:3] if index else table[:1],
    "a list's index": lambda table, index: table.split(1)[index],
    "a tensor's index": lambda table, index: table[index, None],
    "a vector of indices": lambda table, index: table[index[None]],
    "a slice's start": lambda table, index: table[index:][:1],
    "narrow": lambda table, index: table.narrow(0, index, 1),
    "select": lambda table, index: table.select(0, index)[None],
    "a size": lambda table, index: table[len(torch.empty(index)), None],
}
each_mode = pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode], ids=["autograd", "inference"])


class Detour(CpuKernels):
    """Its norms reach `out` by one of `COPIES`."""

    way = "in place"

    def rms_norm(self, *, out, **arguments):
        super().rms_norm(out=(normed := torch.empty_like(out)), **arguments)
        COPIES[self.way](normed, out)


@each_mode
@pytest.mark.parametrize("way", COPIES)
def test_a_write_by_torch_between_native_calls_is_never_lost(mode, way):
    scripted_copy()
    backend, (x, doubled, out) = kernels(), torch.zeros(3, 1, 4)

    def run():
        backend.scale_add(x=x, factor=2.0, addend=None, out=doubled)
        COPIES[way](doubled, out)
        backend.scale_add(x=out, factor=3.0, addend=None, out=out)

    with mode():
        x.fill_(1)
        replay = record(run)
        assert not doubled.any() and not out.any()
        x.fill_(5)
        replay()
    assert out.tolist() == [[30] * 4]


@each_mode
@pytest.mark.parametrize("way", READS)
def test_a_value_that_torch_reads_is_read_anew_in_every_step(mode, way):
    backend, table, index, out = kernels(), torch.arange(6.0).view(3, 2), torch.tensor(0), torch.zeros(1, 2)
    with mode():
        replay = record(lambda: backend.scale_add(x=READS[way](table, index), factor=1.0, addend=None, out=out))
        index.fill_(2)
        replay()
    assert out.tolist() == [[4, 5]]


@each_mode
def test_a_copy_between_storages_is_never_lost(mode):
    source, target = torch.ones(4), torch.zeros(4)
    storages = target.untyped_storage(), source.untyped_storage()
    with mode():
        replay = record(lambda: torch.UntypedStorage.copy_(*storages))
        source.fill_(2)
        replay()
    assert target.tolist() == [2] * 4


@each_mode
def test_views_and_scratch_tensors_are_recorded(mode):
    backend, x, out = kernels(), torch.zeros(3, 8), torch.zeros(2, 4)

    def run():
        left, right = x.data[1:, ...].T.T.unflatten(1, (2, -1)).view(2, x.size(1)).chunk(2, dim=1)
        scratch = torch.empty_like(x.new_empty(len(left), 8)).split([4, 4], dim=1)[0]
        backend.scale_add(x=left, factor=2.0, addend=right.unsqueeze(0).select(0, 0), out=scratch)
        backend.scale_add(x=scratch.narrow(0, 0, 2), factor=1.0, addend=None, out=out)

    with mode():
        replay = recorded(run)
        x.fill_(1)
        replay()
    assert out.tolist() == [[3] * 4] * 2


def test_a_steps_own_error_is_raised_and_later_calls_run_at_once():
    backend, x = kernels(), torch.ones(1, 4)
    with pytest.raises(ValueError, match="one shape"):
        record(lambda: backend.scale_add(x=x, factor=2.0, addend=x[:, :3], out=x))
    backend.scale_add(x=x, factor=2.0, addend=None, out=x)
    assert (x + 1).tolist() == [[3] * 4]


def test_work_on_another_thread_is_out_of_sight_and_the_kit_finds_it():
    class Elsewhere(CpuKernels):
        def soft_cap(self, *, x, cap):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: x.div_(cap).tanh_().mul_(cap)).result()

    descriptor = replace(discover().descriptor("kernels", "cpu"), name="elsewhere")
    assert "wrong when replayed" in str(run_kit("kernels", descriptor, Elsewhere, match="soft_cap ["))


@pytest.fixture
def outcomes(monkeypatch):
    """For each step that the worker is asked to record, whether it does."""
    found = []

    def capture(worker, *, run):
        found.append((replay := record(run)) is not run)
        return replay

    monkeypatch.setattr(CpuWorker, "capture", capture)
    return found


def logprobs(folder, kernels=CpuKernels, **options):
    worker = CpuWorker(spec=DeviceSpec(dtype="float32"))
    driver = Driver(folder, worker=worker, attention=CpuAttention, kernels=kernels, **options)
    with torch.inference_mode():
        return driver.logprobs()


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.mark.parametrize("way", COPIES)
def test_a_model_on_kernels_that_compute_with_torch_runs_eagerly_and_is_right(qwen3, outcomes, way):
    scripted_copy()
    assert logprobs(qwen3, type("Chosen", (Detour,), {"way": way})).equal(logprobs(qwen3, enforce_eager=True))
    assert set(outcomes) == {False}


def test_an_engine_is_right_with_a_plugin_that_claims_recording_and_computes_with_torch(qwen3, site, outcomes):  # noqa: F811
    source = f"from {__name__} import Detour\nclass Backend(Detour): way = '.numpy()'"
    site.plugin("detour", source, kind="kernels", features={RECORDING})

    def generate(kernels):
        with LLM(str(qwen3), kernel_backend=kernels, dtype="float32", kv_cache_memory_bytes=2**20) as llm:
            outcomes.clear()  # of the self-test's
            params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
            [result] = llm.generate([{"prompt_token_ids": TOKENS}], params, use_tqdm=False)
        return result.outputs[0].logprobs, set(outcomes)

    (found, detour_is_recorded), (expected, cpu_is_recorded) = generate("detour"), generate("cpu")
    assert found == expected
    assert (detour_is_recorded, cpu_is_recorded) == ({False}, {True})


@pytest.mark.parametrize(
    "case",
    [
        *("qwen3_5_moe_text", "qwen3_next", "gemma3_text", "gemma4_text", "gemma4_text:moe", "gpt_oss", "glm4_moe"),
        *("granitemoehybrid", "nemotron_h", "lfm2", "deepseek_v3", "olmo3", "ministral3", "phi3", "smollm3"),
    ],
)
def test_every_step_of_a_family_is_recorded_and_has_the_bits_of_eager_calls(tmp_path, outcomes, case):
    build(case, tmp_path)
    assert logprobs(tmp_path).equal(logprobs(tmp_path, enforce_eager=True))
    assert set(outcomes) == {True}
