"""Faults are planted in code that runs through the real worker, and the stand-in must find each."""

import gc
from contextlib import closing

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from core_engine.plugin import ConfigError, DeviceSpec
from core_engine_builtin.cuda.memory import GIB
from core_engine_builtin.cuda.worker import CudaWorker

from tests.card.fault import Fault
from tests.card.state import CARD


@triton.jit
def add(values, amount):
    places = values + tl.arange(0, 4)
    tl.store(places, tl.load(places) + amount)


@pytest.fixture
def worker():
    with closing(CudaWorker(spec=DeviceSpec(dtype="float16", memory_utilization=0.5))) as worker:
        yield worker


@pytest.fixture
def x():
    return torch.arange(4.0, device="cuda")


def test_it_says_that_it_is_a_stand_in():
    assert "stand-in" in torch.cuda.get_device_name()


WAITS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x[0] > 0),
    "tolist": lambda x: x.tolist(),
    "download": lambda x: x.cpu(),
    "pageable upload": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "tensor of a list": lambda x: torch.tensor([1], device="cuda"),
    "list as an index": lambda x: x[[0, 2]],
    "mask as an index": lambda x: x[x > 1],
    "scalar into places": lambda x: x.__setitem__(x.long(), 1.0),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "repeats": lambda x: x.repeat_interleave(x.long()),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: torch.cuda.Event().synchronize(),
    "device": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_synchronisation_is_counted_and_fails_a_capture(worker, x, wait):
    before = CARD.counts["waits"]
    wait(x.clone())
    assert CARD.counts["waits"] == before + 1
    with pytest.raises(Fault, match=r"a synchronisation .* inside a capture"):
        worker.capture(run=lambda: wait(x.clone()))


def test_a_replay_runs_what_was_recorded_on_new_values_and_no_python(worker, x):
    settings, out = {"amount": 1.0}, torch.zeros(4, device="cuda")

    def run():
        temporary = x * 2
        add[(1,)](temporary, settings["amount"])
        temporary[temporary > 6] = 0.0
        out.add_(temporary)

    replay = worker.capture(run=run)
    assert out.tolist() == [1, 3, 5, 0], "the warm-up runs, and the capture does not"
    x.fill_(1)
    settings["amount"], before = 100.0, CARD.counts.copy()
    replay()
    assert CARD.counts - before == {"launches": 1, "kernels": 5}
    assert out.tolist() == [4, 6, 8, 3]


def test_an_allocation_that_outlives_its_capture_fails(worker, x):
    kept = []
    replay = worker.capture(run=lambda: kept.append(x + 1))
    with pytest.raises(Fault, match="an allocation inside a capture has outlived it"):
        replay()


def test_pinned_memory_cannot_be_allocated_inside_a_capture(worker, x):
    with pytest.raises(Fault, match="an allocation of pinned memory inside a capture"):
        worker.capture(run=lambda: x.copy_(torch.ones(4).pin_memory(), non_blocking=True))


def test_a_buffer_that_is_allocated_anew_after_a_capture_fails_the_replay(worker, x):
    buffers = {"plan": torch.ones(4, device="cuda")}
    replay = worker.capture(run=lambda: x.add_(buffers["plan"]))
    replay()
    buffers["plan"] = torch.ones(8, device="cuda")
    with pytest.raises(Fault, match="memory that has been freed"):
        replay()


def test_a_pinned_buffer_may_be_written_again_only_after_its_copy(x):
    buffer, sent = torch.zeros(4).pin_memory(), torch.cuda.Event()
    x.copy_(buffer, non_blocking=True)
    sent.record()
    sent.synchronize()
    buffer.numpy()[:] = 1
    x.copy_(buffer, non_blocking=True)
    sent.synchronize()  # it was recorded before this copy, and so says nothing of it
    buffer.numpy()[:] = 2
    with pytest.raises(Fault, match="written again before the card had read it"):
        torch.cuda.synchronize()


def test_a_download_may_be_read_only_after_a_wait(x):
    copy = x.to("cpu", non_blocking=True)
    for too_early in (copy.tolist, copy.sum, lambda: copy.copy_(x, non_blocking=True)):
        with pytest.raises(Fault, match="used before the card had written it"):
            too_early()
    assert np.isnan(copy.numpy()).all()
    torch.cuda.synchronize()
    assert copy.tolist() == [0, 1, 2, 3]


WRONG_DEVICE = {
    "operand": lambda x: x + torch.ones(4),
    "list of operands": lambda x: torch.cat([x, torch.ones(4)]),
    "output": lambda x: torch.sum(x, 0, out=torch.empty(())),
    "index into the host": lambda x: torch.ones(4)[x.long()],
    "index_select": lambda x: x.index_select(0, torch.tensor([1])),
    "numpy": lambda x: np.asarray(x),
    "program": lambda x: add[(1,)](torch.ones(4), 1.0),
    "second card": lambda x: x.to("cuda:1"),
}


@pytest.mark.parametrize("use", WRONG_DEVICE.values(), ids=WRONG_DEVICE)
def test_a_tensor_on_the_wrong_device_fails(x, use):
    with pytest.raises(Fault, match="wrong device"):
        use(x)


def test_new_tensors_are_where_a_card_would_put_them(x):
    on_card = [x + torch.tensor(1.0), x[1:], x.half(), x.new_empty(2), torch.ones_like(x), torch.ones(2).to(x)]
    on_host = [x.cpu(), x.new_empty(2, device="cpu"), torch.ones(2), torch.ones(2).pin_memory()]
    assert [str(tensor.device) for tensor in on_card + on_host] == ["cuda:0"] * 6 + ["cpu"] * 4


def test_a_launch_that_would_compile_is_reported(monkeypatch):
    values, compiled = torch.zeros(8, dtype=torch.int32, device="cuda"), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"]))
    found = []
    for start, amount in (0, 2), (4, 3), (0, 1), (1, 2):  # Triton specialises on ones and on alignment
        add[(1,)](values[start:], amount)
        found.append(len(compiled))
    assert found == [1, 1, 2, 3]


def test_the_worker_measures_weights_steps_and_graphs(worker, x):
    weights, graphs = torch.empty(GIB, dtype=torch.uint8, device="cuda"), []

    def worst_case():
        graphs.append(worker.capture(run=lambda: weights.new_empty(GIB)))
        weights.new_empty(2 * GIB)

    assert worker.cache_budget(worst_case=worst_case) == pytest.approx((8 - 1 - 1 - 2) * GIB, abs=4096)
    graphs.clear()
    gc.collect()
    assert torch.cuda.memory_reserved() < 2 * GIB


def test_a_step_beyond_the_card_is_refused(worker):
    def worst_case():
        return [torch.empty(GIB, dtype=torch.uint8, device="cuda") for _ in range(17)]

    with pytest.raises(ConfigError, match="the largest step does not fit"):
        worker.cache_budget(worst_case=worst_case)
