"""From the last states of a step's rows to one vector for each of its poolings."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from core_engine.config.pooler import Mode
from core_engine.contracts.step import Step
from core_engine.runner.finite import FiniteCheck
from core_engine.runner.transfers import Transfers


class Pooling:
    def __init__(
        self, modes: tuple[Mode, ...], head: Callable[[Tensor], Tensor], transfers: Transfers, finite: FiniteCheck
    ) -> None:
        self._modes, self._head, self._transfers, self._finite = modes, head, transfers, finite

    def run(self, step: Step, hidden: Tensor) -> Tensor:
        """[poolings, outputs], on its way to the host."""
        parts = [self._pool(mode, step, hidden[: len(step.token_ids)]) for mode in self._modes]
        pooled, download = self._head(torch.cat(parts, dim=1)), self._transfers.download
        self._finite.note([rows[0] for rows in step.poolings], download(pooled.isfinite().all(dim=1)))
        return download(pooled)

    def _pool(self, mode: Mode, step: Step, hidden: Tensor) -> Tensor:
        """A bag adds its rows in order, so its bits do not depend on the other bags."""
        upload = self._transfers.upload
        if mode in ("cls", "lasttoken"):
            ends = np.array([rows[0 if mode == "cls" else -1] for rows in step.poolings])
            return hidden.index_select(0, upload(ends)).float()
        rows = np.concatenate([np.arange(run.start, run.stop) for run in step.poolings])
        starts = np.cumsum([0, *map(len, step.poolings[:-1])])
        if mode == "max":
            return embedding_bag(upload(rows), hidden.float(), upload(starts), mode="max")
        weights = step.positions[rows] + 1 if mode == "weightedmean" else np.ones_like(rows)
        totals = np.add.reduceat(weights, starts, dtype=np.float64)
        sums = embedding_bag(
            upload(rows), hidden.float(), upload(starts), mode="sum", per_sample_weights=upload(weights).float()
        )
        divisors = np.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals
        return sums / upload(divisors.astype(np.float32))[:, None]
