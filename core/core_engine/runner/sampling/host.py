"""Sampling on the CPU. Each row is worked on alone, so neither its batch nor the threads can change a bit."""

from collections.abc import Callable, Sequence
from functools import cache
from math import isfinite

import numpy as np
import torch
from torch import Tensor

from core_engine.contracts.kernels import Kernels
from core_engine.contracts.step import Candidate, Draw, IntArray, Scores, TokenScore
from core_engine.runner.sampling import Drawn, Outcome
from core_engine.runner.sampling.edits import Row, edit, has_edits, settings_of
from core_engine.runner.sampling.filters import choose, drawn_from, in_order


class HostSampler:
    def __init__(self, kernels: Kernels | None = None) -> None:
        """Without kernels that sample on the host, NumPy does."""
        self._kernels = kernels
        self._results = cache(_result_buffers)

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Drawn:
        logits = logits.float().contiguous()
        # Rows are edited in place and then put back, since copying one would take longer than drawing from it.
        edited = [(logits.numpy()[index], draw) for index, draw in enumerate(draws) if has_edits(draw)]
        changes = [(row, *change) for row, draw in edited for change in edit(row, draw)]
        tokens, finite = self._choose(logits, draws)
        for row, places, values in reversed(changes):
            row[places] = values

        outcomes, not_finite = [], []
        for index, (draw, token) in enumerate(zip(draws, tokens, strict=True)):
            if not (finite[index] or isfinite(logits.numpy()[index].max())):  # a mask may have left nothing
                outcomes.append(Outcome(0))
                not_finite.append(draw.row)
            elif draw.settings.num_logprobs is None and not draw.settings.num_candidates:
                outcomes.append(Outcome(token))
            else:
                outcomes.append(_outcome(logits.numpy()[index], draw, token, _edited))
        return Drawn([outcome.token_id for outcome in outcomes], lambda: outcomes, not_finite)

    def _choose(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[int]]:
        """Each row's token, and whether its highest logit is finite."""
        if self._kernels is None:
            rows = logits.numpy()
            chosen = [choose(row, draw) for row, draw in zip(rows, draws, strict=True)]
            return chosen, [isfinite(row[token]) for row, token in zip(rows, chosen, strict=True)]
        table = settings_of(draws, logits.shape[1])
        settings = None if table is None else torch.from_numpy(table)
        both, tokens, finite = self._results(len(draws))
        self._kernels.sample(logits=logits, settings=settings, tokens=tokens, finite=finite)
        chosen, verdicts = both.tolist()
        return chosen, verdicts

    def score(self, logits: Tensor, targets: IntArray, num_logprobs: int) -> Callable[[], list[Scores]]:
        rows = zip(logits.float().numpy(), targets.tolist(), strict=True)
        scores = [_Distribution(row, num_logprobs).scores(target) for row, target in rows]
        return lambda: scores


class _Distribution:
    def __init__(self, logits: Row, num_logprobs: int) -> None:
        self._logits = logits
        self.logprobs = logits - logits.max()
        self.logprobs -= np.log(np.exp(self.logprobs).sum())
        best = in_order(logits, num_logprobs).tolist()
        self._top = [TokenScore(token, float(self.logprobs[token]), rank) for rank, token in enumerate(best, 1)]

    def scores(self, token: int) -> Scores:
        logits, logit = self._logits, self._logits[token]
        ahead = np.count_nonzero(logits[:token] >= logit) + np.count_nonzero(logits[token:] > logit)
        return Scores(TokenScore(token, float(self.logprobs[token]), int(ahead) + 1), self._top)


def draw_processed(logits: Row, draws: Sequence[Draw], process: Callable[[Row], Row]) -> list[Outcome]:
    """Draws that differ only in their random number, with `process` between the edits and the choice."""
    start = _Distribution(logits, 0).logprobs if draws[0].settings.num_candidates else logits
    processed = process(_edited(start, draws[0]))
    return [_outcome(logits, draw, choose(processed, draw), lambda row, draw: processed) for draw in draws]


def _outcome(logits: Row, draw: Draw, token: int, edited: Callable[[Row, Draw], Row]) -> Outcome:
    """A token with the logprobs that were asked for, or in its place a beam's candidates."""
    settings = draw.settings
    if settings.num_candidates:
        own = _Distribution(logits, settings.num_logprobs or 0)
        adjusted = edited(own.logprobs, draw)
        best = [token for token in in_order(adjusted, settings.num_candidates).tolist() if adjusted[token] > -np.inf]
        candidates = [Candidate(float(adjusted[token]), own.scores(token)) for token in best]
        return Outcome(best[0] if best else 0, candidates=candidates)
    if settings.num_logprobs is None:
        return Outcome(token)
    if settings.processed_logprobs:
        logits = drawn_from(edited(logits, draw), settings, token)
    return Outcome(token, _Distribution(logits, settings.num_logprobs).scores(token))


def _edited(row: Row, draw: Draw) -> Row:
    if has_edits(draw):
        edit(row := row.copy(), draw)
    return row


def _result_buffers(count: int) -> tuple[IntArray, Tensor, Tensor]:
    both = np.empty((2, count), np.int32)
    return both, torch.from_numpy(both[0]), torch.from_numpy(both[1])
