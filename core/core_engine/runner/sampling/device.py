"""Sampling on an accelerator: the whole batch at once, with no operation that waits for the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from core_engine.contracts.step import Candidate, Draw, IntArray, Scores, TokenScore
from core_engine.runner.sampling import Drawn, Outcome
from core_engine.runner.sampling.edits import LIMIT, bounded, edits_of
from core_engine.runner.transfers import Transfers

_WHOLE = 2.0**32
"""The best token's weight. Weights are integers so that their sums do not depend on the order of additions."""
_DIGIT_BITS = 11


class DeviceSampler:
    def __init__(self, transfers: Transfers) -> None:
        self._upload, self._download = transfers.upload, transfers.download

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Drawn:
        logits, settings = logits.float(), [draw.settings for draw in draws]
        beams = [row for row, its in enumerate(settings) if its.num_candidates]
        reported = [row for row, its in enumerate(settings) if its.num_logprobs is not None and not its.num_candidates]
        sampled = [row for row, its in enumerate(settings) if its.temperature and not its.num_candidates]

        adjusted = logits
        if beams:
            beam_rows = self._upload(np.array(beams))
            adjusted = logits.index_copy(0, beam_rows, logits[beam_rows].log_softmax(1))
        adjusted = self._edited(adjusted, draws)
        tokens = adjusted.argmax(1)
        if sampled:
            rows = self._upload(np.array(sampled))
            tokens[rows] = self._sample(adjusted[rows], [draws[row] for row in sampled])
        chosen = self._download(tokens)

        if reported:
            rows = self._upload(np.array(reported))
            read_scores = self._scores(logits[rows], tokens[rows, None], [settings[r].num_logprobs for r in reported])
        if beams:
            best = _in_order(adjusted[beam_rows], max(settings[row].num_candidates for row in beams))
            values = self._download(adjusted[beam_rows[:, None], best])
            read_beams = self._scores(logits[beam_rows], best, [settings[row].num_logprobs for row in beams])

        def read() -> list[Outcome]:
            outcomes = [Outcome(token) for token in chosen.tolist()]
            if reported:
                for row, (scores,) in zip(reported, read_scores(), strict=True):
                    outcomes[row] = outcomes[row]._replace(scores=scores)
            if beams:
                for row, its_values, its_scores in zip(beams, values.tolist(), read_beams(), strict=True):
                    found = [Candidate(*pair) for pair in zip(its_values, its_scores, strict=True) if pair[0] > -np.inf]
                    outcomes[row] = outcomes[row]._replace(candidates=found[: settings[row].num_candidates])
            return outcomes

        return Drawn(tokens, read)

    def score(self, logits: Tensor, targets: IntArray, num_logprobs: int) -> Callable[[], list[Scores]]:
        tokens = self._upload(targets.astype(np.int64))[:, None]
        read = self._scores(logits.float(), tokens, [num_logprobs] * len(targets))
        return lambda: [scores for (scores,) in read()]

    def _scores(self, logits: Tensor, tokens: Tensor, counts: Sequence[int | None]) -> Callable[[], list[list[Scores]]]:
        """For each row, the scores of each of its `tokens`, with its own count of the most likely ones."""
        logprobs, keys = logits.log_softmax(1), _keys(logits)
        top = keys.topk(min(max(count or 0 for count in counts), keys.shape[1])).indices
        ranks = torch.stack([(keys >= key[:, None]).sum(1) for key in keys.gather(1, tokens).T], dim=1)
        results = [self._download(t) for t in (tokens, logprobs.gather(1, tokens), ranks, top, logprobs.gather(1, top))]

        def read() -> list[list[Scores]]:
            rows = []
            for count, *given, top_ids, top_logprobs in zip(counts, *(t.tolist() for t in results), strict=True):
                best = list(map(TokenScore, top_ids, top_logprobs, range(1, (count or 0) + 1)))
                rows.append([Scores(token, best) for token in map(TokenScore, *given)])
            return rows

        return read

    def _edited(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        vocab_size = logits.shape[1]
        edits = {row: found for row, draw in enumerate(draws) if (found := edits_of(draw))}
        masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}
        if edits:
            places = self._upload(np.concatenate([row * vocab_size + its.token_ids for row, its in edits.items()]))
            bias, repetition, penalty = self._upload(np.concatenate([np.stack(its[1:]) for its in edits.values()], 1))
            values = logits.take(places) + bias
            values = torch.where(values > 0, values / repetition, values * repetition).clamp(-LIMIT, LIMIT) - penalty
            logits = logits.flatten().index_put((places,), values).view_as(logits)
        if masks:
            words = np.full((len(draws), -(-vocab_size // 32)), -1, dtype=np.int32)
            for row, mask in masks.items():
                words[row] = 0
                words[row, : len(mask)] = mask[: words.shape[1]]
            bits = self._upload(words)[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
            logits = logits.masked_fill(bits.flatten(1)[:, :vocab_size] & 1 == 0, -torch.inf)
        return logits

    def _sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        vocab_size, settings = logits.shape[1], [draw.settings for draw in draws]
        rows = [
            (bounded(its.temperature), its.min_p, min(its.top_k or vocab_size, vocab_size), its.top_p, draw.uniform)
            for its, draw in zip(settings, draws, strict=True)
        ]
        temperature, min_p, top_k, top_p, uniform = self._upload(np.array(rows, dtype=np.float64)).split(1, dim=1)
        # A row with nothing allowed has only NaN here, so it weighs nothing and draws token 0.
        gaps = (logits.amax(1, keepdim=True) - logits).nan_to_num(torch.inf, torch.inf).abs()
        shares = (gaps / -temperature.float()).exp()
        weights = (shares * _WHOLE).long().masked_fill(shares < min_p.float(), 0)
        if any(0 < its.top_k < vocab_size for its in settings):
            weights *= _best_holding(gaps, torch.ones_like(weights), top_k.long())
        if any(its.top_p < 1 for its in settings):
            weights *= _best_holding(gaps, weights, (weights.sum(1, keepdim=True) * top_p).ceil().long().clamp(min=1))
        running = weights.cumsum(1)
        total = running[:, -1:]
        return torch.searchsorted(running, torch.minimum((total * uniform).long(), total - 1), right=True)[:, 0]


def _best_holding(gaps: Tensor, weights: Tensor, needed: Tensor) -> Tensor:
    """Mark the fewest tokens of smallest gap that weigh `needed`, narrowing the cut by one digit of the gap a pass."""
    digits, bits = 1 << _DIGIT_BITS, gaps.view(torch.int32)  # floats without a sign are ordered as their bits are
    kept, undecided = torch.zeros_like(gaps, dtype=torch.bool), torch.ones_like(gaps, dtype=torch.bool)
    for shift in (2 * _DIGIT_BITS, _DIGIT_BITS, 0):
        digit = ((bits >> shift) & (digits - 1)).long()
        by_digit = weights.new_zeros(len(gaps), digits).scatter_add_(1, digit, weights * undecided)
        running = by_digit.cumsum(1)
        cut = (running < needed).sum(1, keepdim=True).clamp(max=digits - 1)
        needed = needed - (running - by_digit).gather(1, cut)
        kept |= undecided & (digit < cut)
        undecided &= digit == cut
    tied = weights * undecided
    return kept | (undecided & (tied.cumsum(1) - tied < needed))


def _keys(logits: Tensor) -> Tensor:
    """Distinct integers, higher for a higher logit and then for a lower id."""
    bits = (logits + 0.0).view(torch.int32)  # the addition turns -0.0 into 0.0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    return ordered * 2**32 - torch.arange(logits.shape[1], device=logits.device)


def _in_order(logits: Tensor, count: int) -> Tensor:
    return _keys(logits).topk(min(count, logits.shape[1])).indices
