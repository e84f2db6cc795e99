"""Running out of memory, however the library at hand reports it."""

from collections.abc import Iterator
from contextlib import contextmanager

from core_engine.contracts.errors import ConfigError, is_out_of_memory


@contextmanager
def refusing_what_does_not_fit(what: str, device: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(f"{what} do not fit in the memory of {device}; {remedy}") from error
