"""Gives the system back what the heap no longer needs."""

import ctypes


def return_free_memory() -> None:
    """glibc keeps the gaps that loading leaves in its heap, which can be a tenth of a small model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
