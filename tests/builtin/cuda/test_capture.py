"""A mock stands in for torch.cuda, so these show what the worker keeps alive and nothing about real graphs."""

import weakref
from unittest.mock import MagicMock

import torch
from core_engine.plugin import DeviceSpec
from core_engine_builtin.cuda.worker import CudaWorker


def test_operands_live_as_long_as_the_replay_that_reads_their_memory(monkeypatch):
    cuda = MagicMock(device_count=lambda: 1)
    monkeypatch.setattr(torch, "cuda", cuda)
    operand = torch.ones(1)
    alive = weakref.ref(operand)
    replay = CudaWorker(spec=DeviceSpec(dtype="bfloat16")).capture(run=operand.neg_)
    del operand

    replay()
    cuda.CUDAGraph().replay.assert_called_once()
    assert alive() is not None
    del replay
    assert alive() is None
