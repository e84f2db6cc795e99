"""Running out of memory, however the library at hand reports it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from core_engine.contracts.errors import ConfigError


def is_out_of_memory(error: Exception) -> bool:
    # torch's host allocator and the system's mmap say so only in words.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


@contextmanager
def refusing_what_does_not_fit(what: str, device: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(f"{what} do not fit in the memory of {device}; {remedy}") from error
