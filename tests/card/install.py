"""Puts the stand-in where torch has its CUDA functions. It is a T4, since the interpreter has no bfloat16 either."""

import os
import threading
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from types import SimpleNamespace

import torch

from tests.card import programs
from tests.card.devices import Devices
from tests.card.environment import NAME
from tests.card.graphs import Graph
from tests.card.state import CARD
from tests.card.streams import Event, Stream

PROPERTIES = SimpleNamespace(
    name=NAME,
    major=7,
    minor=5,
    multi_processor_count=2,
    shared_memory_per_block_optin=64 * 1024,
    total_memory=CARD.memory.total,
)


def install():
    memory = CARD.memory
    vars(torch.cuda).update(
        is_available=lambda: _device_count() > 0,
        device_count=_device_count,
        current_device=lambda: 0,
        set_device=lambda device: _end_measuring(),  # the last worker's may have raised
        get_device_name=lambda device=None: NAME,
        get_device_capability=lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
        get_device_properties=lambda device=None: PROPERTIES,
        synchronize=lambda device=None: CARD.wait("torch.cuda.synchronize", CARD.in_flight),
        current_stream=lambda device=None: CARD.stream,
        stream=_on_stream,
        is_current_stream_capturing=lambda: CARD.recording,
        Stream=_Stream,
        Event=_Event,
        CUDAGraph=Graph,
        empty_cache=lambda: CARD.refuse_in_capture("a synchronisation (empty_cache)"),
        mem_get_info=lambda device=None: (memory.total - memory.reserved, memory.total),
        memory_allocated=lambda device=None: memory.allocated,
        memory_reserved=lambda device=None: memory.reserved,
        max_memory_reserved=_end_measuring,
        reset_peak_memory_stats=_begin_measuring,
    )
    torch.version.cuda = "13.0"
    torch.accelerator.device_index = nullcontext
    if find_spec("triton"):
        programs.install()
    _in_every_thread()


class _Stream(Stream):
    def __init__(self, device=None):
        super().__init__(CARD)


class _Event(Event):
    def __init__(self):
        super().__init__(CARD)


def _device_count():
    return int(os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"))


def _begin_measuring(device=None):
    """The steps that a worker measures are the largest of all, and no result of theirs is used."""
    CARD.memory.peak, CARD.measuring = CARD.memory.reserved, True


def _end_measuring(device=None):
    CARD.measuring = False
    return CARD.memory.peak


@contextmanager
def _on_stream(stream):
    before, CARD.thread.stream = CARD.stream, stream
    try:
        yield
    finally:
        CARD.thread.stream = before


def _in_every_thread():
    """torch keeps its modes by thread."""
    bootstrap = threading.Thread._bootstrap_inner

    def with_devices(thread):
        with Devices():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = with_devices
    Devices().__enter__()
