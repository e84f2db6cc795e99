"""What a process that does nothing but serve may change about itself."""

import gc
import logging
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from core_engine import machine
from core_engine.contracts.errors import ConfigError
from core_engine.logs import logging_in_background
from core_engine.server.settings import ServerSettings

logger = logging.getLogger(__name__)

REQUEST_MEMORY_SHARE = 0.25
"""Of the memory that is available. A cache on the host may take half of that yet, as its pages are first written."""
LEAST_REQUEST_MEMORY_BYTES = 64 * 2**20
"""Less would refuse a plain chat with a model of long context."""
OWN_DESCRIPTORS = 256
"""Kept for weights, adapters and the workers that a restart brings."""
SWITCH_SECONDS = 0.0005
"""A step gives up the GIL several times, and waits this long for it whenever another thread is busy."""


def room_for_connections(asked: int | None) -> int:
    """Raises the limit on open files as far as is needed and allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (asked or ServerSettings.max_connections) + OWN_DESCRIPTORS
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if asked and limit < wanted:
        raise ConfigError(
            f"--max-connections {asked} needs {wanted} open files, and this process may have {hard}; "
            "lower it, or raise the hard limit (ulimit -Hn)"
        )
    if soft != resource.RLIM_INFINITY and soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return asked or max(limit - OWN_DESCRIPTORS, limit // 2)


def room_for_requests() -> int:
    """The default budget. Call it once the model has loaded."""
    usual = ServerSettings.request_memory_bytes
    room = min(usual, max(int(machine.available_memory() * REQUEST_MEMORY_SHARE), LEAST_REQUEST_MEMORY_BYTES))
    if room < usual:
        logger.info("requests get %d MiB, to fit the free memory; --request-memory-bytes overrides that", room // 2**20)
    return room


@contextmanager
def without_long_pauses() -> Iterator[None]:
    """Enter it once the model has loaded."""
    usual = sys.getswitchinterval()
    # A full collection stops every thread to walk the libraries' objects. Frozen ones are left out, and so never freed,
    # which a worker in this process must be when it is restarted.
    if psutil.Process().children():
        gc.freeze()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        with logging_in_background():
            yield
    finally:
        sys.setswitchinterval(usual)
        gc.unfreeze()
