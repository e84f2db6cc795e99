"""What a request has pooled, and what becomes of the numbers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from core_engine.config.pooler import ScoreFunction


@dataclass(frozen=True, kw_only=True)
class PoolingTask:
    positions: range
    """The tokens that are pooled. Unless it is the last alone, the prompt is a span."""
    token_types: list[int] | None = None
    dimensions: int | None = None
    normalize: bool = False
    function: ScoreFunction = "identity"

    def result(self, pooled: NDArray[np.float32]) -> list[float]:
        """Numbers that float32 holds, so that they are the same in base64."""
        values = pooled[: self.dimensions].astype(np.float64)
        if self.normalize:
            values /= max(np.sqrt(np.square(values).sum()), 1e-12)
        elif self.function == "sigmoid":
            values = np.exp(-np.logaddexp(0, -values))
        elif self.function == "softmax":
            values = np.exp(values - np.logaddexp.reduce(values))
        numbers: list[float] = values.astype(np.float32).tolist()
        return numbers
