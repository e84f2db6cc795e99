"""The device that a trial runs on."""

from dataclasses import dataclass

from core_engine.contracts.worker import Worker


@dataclass(frozen=True, kw_only=True)
class Device:
    """An open worker and the types that it computes in."""

    worker: Worker
    dtype: str
    activation_dtype: str

    @property
    def name(self) -> str:
        return self.worker.device()
