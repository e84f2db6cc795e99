"""A pytest plugin that puts the Arm build, under qemu, in place of the native module. `scripts/test-arm` loads it.

Tests and their oracles run here at full speed. Arrays are copied to and from memory that the emulators share.
"""

import ctypes
import enum
import io
import mmap
import os
import pickle
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

BUILD = Path(__file__).parents[2] / "build" / "arm"
PROCESSORS = {"neon": "cortex-a72", "neon_dotprod": "neoverse-n1", "neon_i8mm": "max"}
"""Each set runs on the least processor that has it, where a stray later instruction ends the emulator."""
LONG_TESTS = {
    "test_attention_matches_the_reference_in_a_cache_full_of_nan": "negative scale|small blocks|odd blocks|fp8",
    "test_a_query_has_the_same_bits_in_any_chunk_on_any_threads": "small blocks|int8, window",
    "test_a_row_has_the_same_bits_among_any_rows_on_any_threads": "float",
    "test_a_table_and_its_head_match_the_dequantized_weight": "float32.*(_K|FP4|Q8_0|Q4_1|IQ4_XS|e4m3 in)",
    "test_a_row_has_the_same_bits_among_any_rows_and_beside_nan": None,
    "test_tasks_of_several_panels_give_the_bits_of_single_rows": None,
    "test_a_replay_leaves_all_memory_as_eager_calls_do": "13-64",
    "test_products_that_fetch_the_next_attentions_history_keep_their_bits": "40-None-2",
}
"""With a pattern for the cases that run by default. The others are marked slow."""
DLPACK_CODES = {torch.uint8: 1, torch.bfloat16: 4}
"""Of the types that are neither signed integers (0) nor IEEE floats (2)."""


class SharedMemory:
    """Holds a copy of each whole storage, so that views overlap there as they do here."""

    def __init__(self, size=1 << 30):
        self.file = os.memfd_create("arrays")
        os.ftruncate(self.file, size)
        self._memory = mmap.mmap(self.file, size)
        self.clear()

    def clear(self):
        self._offsets, self._used = {}, 0

    def offset(self, storage):
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._offsets:
            self._offsets[key], self._used = self._used, self._used + storage.nbytes() // 64 * 64 + 64
        return self._offsets[key]

    def copy(self, storages, *, back):
        for storage in storages:
            there = (ctypes.c_char * storage.nbytes()).from_buffer(self._memory, self.offset(storage))
            ends = (storage.data_ptr(), there) if back else (there, storage.data_ptr())
            ctypes.memmove(*ends, storage.nbytes())


shared = SharedMemory()


class Remote:
    """An object in an emulator."""

    def __init__(self, emulator, number, kind):
        self.emulator, self.number, self.kind = emulator, number, kind
        self.storages = set()
        """Those that a recording reads and writes when it runs."""
        self.made_by = None
        """The call that returned it. An object that Python keeps between tests is made again in another emulator."""

    def __getattr__(self, name):
        return self.emulator.attribute(self, name)


class Writer(pickle.Pickler):
    def __init__(self, emulator, file):
        super().__init__(file)
        self._emulator, self.storages = emulator, set()

    def persistent_id(self, value):
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            self.storages.add(storage := value.untyped_storage())
            offset = shared.offset(storage) + value.storage_offset() * value.itemsize
            code = DLPACK_CODES.get(value.dtype, 2 * value.dtype.is_floating_point)
            return "array", offset, code, 8 * value.itemsize, tuple(value.shape), value.stride()
        if isinstance(value, Remote):
            self.storages |= value.storages
            return "object", (value if value.emulator is self._emulator else self._emulator.ask(*value.made_by)).number
        return ("member", type(value).__name__, value.name) if isinstance(value, enum.Enum) else None


class Reader(pickle.Unpickler):
    def __init__(self, emulator, file):
        super().__init__(file)
        self._emulator = emulator

    def persistent_load(self, reference):
        kind, *details = reference
        return enum.Enum(*details) if kind == "enum" else Remote(self._emulator, *details)


class Emulator:
    def __init__(self, processor):
        python, module = BUILD / "root/usr/bin/python3", next(BUILD.glob("_native*.so"))
        libraries = ":".join(str(BUILD / "root" / folder / "aarch64-linux-gnu") for folder in ("lib", "usr/lib"))
        qemu = "qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={libraries}"
        self.processor = processor
        self._process = subprocess.Popen(
            [*qemu, python, "-IS", Path(__file__).with_name("guest.py"), module, str(shared.file)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[shared.file],
        )

    def attribute(self, target, name):
        def call(*args, **kwargs):
            with torch._C.DisableTorchFunction():  # a step may be being recorded
                return self.ask(target, name, (args, kwargs))

        value = self.ask(target, name, None)
        return call if value is ... else value

    def ask(self, target, name, arguments):
        writer = Writer(self, request := io.BytesIO())
        writer.dump((target, name, arguments))
        shared.copy(writer.storages, back=False)
        self._process.stdin.write(request.getvalue())
        self._process.stdin.flush()
        try:
            reply = Reader(self, self._process.stdout).load()
        except EOFError:
            pytest.exit(f"the emulated {self.processor} ended with {self._process.wait()} in {name}", returncode=1)
        if isinstance(reply, Exception):
            raise reply
        shared.copy(writer.storages, back=True)
        if isinstance(reply, Remote):
            reply.made_by = target, name, arguments
        for value in target, reply:
            if isinstance(value, Remote) and value.kind == "Recording":
                value.storages |= writer.storages
        return reply

    def close(self):
        self._process.communicate()


EMULATORS = {processor: Emulator(processor) for processor in dict.fromkeys(PROCESSORS.values())}


@cache
def module_attribute(processor, name):
    return EMULATORS[processor].attribute(None, name)


class Native(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return module_attribute(PROCESSORS[os.environ.get("CORE_ENGINE_MAX_ISA", "neon_i8mm")], name)


sys.modules["core_engine_builtin.cpu._native"] = Native("_native")
torch.utils.dlpack.to_dlpack = lambda tensor: tensor  # a capsule would not tell which storage it is a view of


@pytest.fixture(autouse=True)
def empty_shared_memory():
    shared.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that take an instruction set. The later sets differ from `neon` in packed products alone."""

    def isa_of(item):
        return item.callspec.params.get("isa") if hasattr(item, "callspec") else None

    items[:] = [item for item in items if item.path.parent.name == "arm" or isa_of(item) in PROCESSORS]
    for item in filter(isa_of, items):
        quick = LONG_TESTS.get(item.originalname, "")
        if quick is None or not re.search(quick, item.callspec.id):
            item.add_marker(pytest.mark.slow)
        if isa_of(item) != "neon" and "overflow" not in item.originalname.split("_"):
            item.add_marker(pytest.mark.slow)


def pytest_unconfigure():
    for emulator in EMULATORS.values():
        emulator.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"nothing may be skipped under emulation: {report.longrepr}"
    return report
