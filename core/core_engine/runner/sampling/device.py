"""Sampling on an accelerator: the whole batch at once, with no operation that waits for the device."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from core_engine.contracts.kernels import Kernels
from core_engine.contracts.step import Candidate, Draw, IntArray, Scores, TokenScore
from core_engine.runner.finite import FiniteCheck
from core_engine.runner.sampling import Drawn, Outcome
from core_engine.runner.sampling.edits import LIMIT, Edits, edits_of, settings_of
from core_engine.runner.transfers import Transfers


class DeviceSampler:
    def __init__(self, kernels: Kernels, transfers: Transfers, finite: FiniteCheck) -> None:
        self._kernels, self._finite = kernels, finite
        self._upload, self._download = transfers.upload, transfers.download

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Drawn:
        settings, step_rows = [draw.settings for draw in draws], [draw.row for draw in draws]
        beams = [row for row, its in enumerate(settings) if its.num_candidates]
        reported = [row for row, its in enumerate(settings) if its.num_logprobs is not None and not its.num_candidates]
        edits = {row: found for row, draw in enumerate(draws) if (found := edits_of(draw))}
        masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}

        adjusted = logits
        if beams or edits or masks:
            self._finite.logits(logits, step_rows)  # first, since a mask may hide a NaN or leave no finite logit
            adjusted = logits.to(torch.float32, copy=True)
            if beams:
                beam_rows = self._upload(np.array(beams))
                adjusted[beam_rows] = adjusted[beam_rows].log_softmax(1)
            self._edit(adjusted, edits, masks)
        results = logits.new_empty(2, len(draws), dtype=torch.int32)
        tokens, finite = results
        self._kernels.sample(
            logits=adjusted, settings=self._settings(draws, logits.shape[1]), tokens=tokens, finite=finite
        )
        chosen, verdicts = self._download(results)
        if adjusted is logits:
            self._finite.note(step_rows, verdicts)

        if reported:
            rows = slice(None) if len(reported) == len(draws) else self._upload(np.array(reported))
            scored, theirs = logits[rows], [settings[row] for row in reported]
            if theirs[0].processed_logprobs:  # an engine has one mode
                scored = self._processed(adjusted[rows], tokens[rows, None], [draws[row] for row in reported])
            read_scores = self._scores(scored, tokens[rows, None], [its.num_logprobs for its in theirs])
        if beams:
            best = self._best(adjusted[beam_rows], max(settings[row].num_candidates for row in beams))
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
        read = self._scores(logits, self._upload(targets)[:, None], [num_logprobs] * len(targets))
        return lambda: [scores for (scores,) in read()]

    def _processed(self, logits: Tensor, drawn: Tensor, draws: Sequence[Draw]) -> Tensor:
        """The logits of the distributions that were drawn from."""
        if (settings := self._settings(draws, logits.shape[1])) is None:
            return logits
        temperature, min_p, top_k, top_p, _ = settings.T[:, :, None]
        greedy = temperature == 0
        scaled: Tensor = (logits.float() - logits.amax(1, keepdim=True)) / temperature.masked_fill(greedy, 1)
        if not any(its.min_p or its.top_k > 0 or its.top_p < 1 for its in (draw.settings for draw in draws)):
            return scaled
        weights, order = scaled.exp().sort(dim=1, descending=True, stable=True)
        kept = (weights >= min_p) & (torch.arange(weights.shape[1], device=weights.device) < top_k)
        running = weights.mul_(kept).cumsum(1)
        kept &= (running - weights < top_p * running[:, -1:]) | (top_p >= 1)
        # The kernels sum in another order, so at the cut they may have kept one more.
        kept = kept.scatter(1, order, kept).scatter_(1, drawn.long(), True)
        return scaled.masked_fill_(~(kept | greedy), -torch.inf)

    def _best(self, logits: Tensor, count: int) -> Tensor:
        best = logits.new_empty(len(logits), min(count, logits.shape[1]), dtype=torch.int32)
        if count:
            self._kernels.best_tokens(logits=logits, out=best)
        return best

    def _scores(self, logits: Tensor, tokens: Tensor, counts: Sequence[int | None]) -> Callable[[], list[list[Scores]]]:
        """For each row, the scores of each of its `tokens`, with its own count of the most likely ones."""
        top, ranks = self._best(logits, max(count or 0 for count in counts)), tokens.new_empty(tokens.shape)
        log_sums = logits.new_empty(len(logits), dtype=torch.float32)
        self._kernels.rank_tokens(logits=logits, tokens=tokens, ranks=ranks, log_sums=log_sums)
        own, of_top = (logits.gather(1, ids.long()) - log_sums[:, None] for ids in (tokens, top))
        results = [self._download(tensor) for tensor in (tokens, own, ranks, top, of_top)]

        def read() -> list[list[Scores]]:
            rows = []
            for count, *given, top_ids, top_logprobs in zip(counts, *(t.tolist() for t in results), strict=True):
                best = list(map(TokenScore, top_ids, top_logprobs, range(1, (count or 0) + 1)))
                rows.append([Scores(token, best) for token in map(TokenScore, *given)])
            return rows

        return read

    def _edit(self, logits: Tensor, edits: Mapping[int, Edits], masks: Mapping[int, IntArray]) -> None:
        vocab_size = logits.shape[1]
        if edits:
            places = self._upload(np.concatenate([row * vocab_size + its.token_ids for row, its in edits.items()]))
            bias, repetition, penalty = self._upload(np.concatenate([np.stack(its[1:]) for its in edits.values()], 1))
            values = logits.take(places) + bias
            values = torch.where(values > 0, values / repetition, values * repetition).clamp(-LIMIT, LIMIT) - penalty
            logits.put_(places, values)
        if masks:
            words = np.full((len(logits), -(-vocab_size // 32)), -1, dtype=np.int32)
            for row, mask in masks.items():
                words[row] = 0
                words[row, : len(mask)] = mask[: words.shape[1]]
            bits = self._upload(words.view(np.uint8))[:, :, None] & self._upload(1 << np.arange(8, dtype=np.uint8))
            logits.masked_fill_(bits.flatten(1)[:, :vocab_size] == 0, -torch.inf)

    def _settings(self, draws: Sequence[Draw], vocab_size: int) -> Tensor | None:
        settings = settings_of(draws, vocab_size)
        return None if settings is None else self._upload(settings)
