"""Runs in an Arm Python under qemu, and makes the calls of the native module that `emulation.py` asks for."""

import ctypes
import enum
import importlib.util
import mmap
import pickle
import struct
import sys

module_path, memory_file = sys.argv[1], int(sys.argv[2])
spec = importlib.util.spec_from_file_location("_native", module_path)
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)

memory = mmap.mmap(memory_file, 0)
base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
objects = []


def capsule(offset, code, bits, shape, strides):
    """A DLManagedTensor on the CPU, with no deleter."""
    sizes = (ctypes.c_int64 * (2 * len(shape)))(*shape, *strides)
    start = ctypes.addressof(sizes)
    tensor = struct.pack("PiiiBBHPP24x", base + offset, 1, 0, len(shape), code, bits, 1, start, start + 8 * len(shape))
    objects.append((sizes, tensor))
    return new_capsule(tensor, b"dltensor", None)


class Reader(pickle.Unpickler):
    def persistent_load(self, reference):
        kind, *details = reference
        if kind == "array":
            return capsule(*details)
        return objects[details[0]] if kind == "object" else getattr(native, details[0])[details[1]]


class Writer(pickle.Pickler):
    def persistent_id(self, value):
        if isinstance(value, enum.EnumType):
            return "enum", value.__name__, list(value.__members__)
        if type(value).__module__ == "_native":
            objects.append(value)
            return "object", len(objects) - 1, type(value).__name__
        return None


def answer(target, name, arguments):
    """With no arguments an attribute is read, and a function reads as `...`."""
    value = getattr(native if target is None else target, name)
    if arguments:
        return value(*arguments[0], **arguments[1])
    return ... if callable(value) and not isinstance(value, enum.EnumType) else value


while sys.stdin.buffer.peek():
    request = Reader(sys.stdin.buffer).load()
    try:
        reply = answer(*request)
    except Exception as error:
        reply = error
    Writer(sys.stdout.buffer).dump(reply)
    sys.stdout.buffer.flush()
