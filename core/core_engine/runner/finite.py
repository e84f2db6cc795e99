"""Finds the rows of a step whose numbers are not finite, without waiting for the device."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from core_engine.runner.transfers import Transfers


class FiniteCheck:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._verdicts: list[tuple[Sequence[int], Tensor | NDArray[np.bool_]]] = []

    def states(self, states: Tensor) -> None:
        """Check the step's first rows."""
        if self._transfers.on_host:
            self._verdicts.append((range(len(states)), np.isfinite(states.float().numpy()).all(axis=1)))
        else:
            self._verdicts.append((range(len(states)), self._transfers.download(states.isfinite().all(dim=1))))

    def logits(self, logits: Tensor, rows: Sequence[int]) -> None:
        """Check these rows, and zero the bad ones so that no sampler meets them. Some logits may be minus infinity."""
        if self._transfers.on_host:
            if not (finite := np.isfinite(logits.float().numpy().max(axis=1))).all():
                logits[np.flatnonzero(~finite).tolist()] = 0
                self._verdicts.append((rows, finite))
        else:
            peaks = logits.amax(dim=1).isfinite()
            logits.masked_fill_(~peaks[:, None], 0)
            self._verdicts.append((rows, self._transfers.download(peaks)))

    def note(self, rows: Sequence[int], finite: Tensor) -> None:
        """Verdicts that something else is downloading."""
        self._verdicts.append((rows, finite))

    def end_step(self) -> Callable[[], list[int]]:
        """What it returns lists the bad rows, once the device is done."""
        verdicts, self._verdicts = self._verdicts, []
        return lambda: [
            row
            for rows, finite in verdicts
            for row, is_finite in zip(rows, finite.tolist(), strict=True)
            if not is_finite
        ]
