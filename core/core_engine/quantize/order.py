"""What the user asked for. It travels to the writer's process as JSON."""

from dataclasses import dataclass

ORDER_FILE = "order.json"
ERROR_FILE = "error.txt"
CHECKPOINT_FOLDER = "checkpoint"


@dataclass(frozen=True, kw_only=True)
class Order:
    model: str
    method: str
    bits: int = 4
    group_size: int | None = None
    texts: list[str] | None = None
    """None has the model write its own calibration text."""
    calibration_tokens: int | None = None
    trust_remote_code: bool = False
