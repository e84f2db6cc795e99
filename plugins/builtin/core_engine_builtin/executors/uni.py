"""The default for one worker."""

from core_engine.plugin import LocalExecutor


class UniExecutor(LocalExecutor):
    """One worker, in the caller's process."""
