"""The PyTorch bodies of the sampling operations of `Kernels`. None waits for the device."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_WHOLE = 2.0**32
"""The best token's weight. Weights are integers so that their sums do not depend on the order of additions."""
_DIGIT_BITS = 11
_FEW_ROWS = 16
"""Keys take 29 bytes a logit on their way, and start-up measures memory with kernels that may not need them."""


def sample(logits: Tensor, settings: Tensor | None, tokens: Tensor, finite: Tensor) -> None:
    peaks, chosen = logits.amax(1, keepdim=True), logits.argmax(1)
    if settings is not None:
        gaps = (peaks.float() - logits).nan_to_num(inf, inf).abs()
        chosen = chosen.where(settings[:, 0] == 0, _draw(gaps, settings))
    finite.copy_(peaks[:, 0].isfinite())
    tokens.copy_(chosen * finite)


def best_tokens(logits: Tensor, out: Tensor) -> None:
    for rows, best in zip(logits.split(_FEW_ROWS), out.split(_FEW_ROWS), strict=True):
        best.copy_(_keys(rows).topk(out.shape[1]).indices)


def rank_tokens(logits: Tensor, tokens: Tensor, ranks: Tensor, log_sums: Tensor) -> None:
    keys = _keys(logits)
    for rank, key in zip(ranks.T, keys.gather(1, tokens.long()).T, strict=True):
        rank.copy_((keys >= key[:, None]).sum(1))
    log_sums.copy_(logits.float().logsumexp(1))


def _draw(gaps: Tensor, settings: Tensor) -> Tensor:
    import torch

    temperature, min_p, top_k, top_p, uniform = settings.split(1, dim=1)
    shares = (gaps / -temperature).exp().nan_to_num(0)
    weights = (shares * _WHOLE).long().masked_fill(shares < min_p, 0)
    weights *= _best_holding(gaps, torch.ones_like(weights), top_k.long())
    weights *= _best_holding(gaps, weights, (weights.sum(1, keepdim=True) * top_p.double()).ceil().long().clamp(min=1))
    running = weights.cumsum(1)
    total = running[:, -1:]
    return torch.searchsorted(running, torch.minimum((total * uniform.double()).long(), total - 1), right=True)[:, 0]


def _best_holding(gaps: Tensor, weights: Tensor, needed: Tensor) -> Tensor:
    """Mark the fewest tokens of smallest gap that weigh `needed`, narrowing the cut by one digit of the gap a pass."""
    import torch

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
    import torch

    bits = (logits.float() + 0.0).view(torch.int32)  # the addition turns -0.0 into 0.0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    return ordered * 2**32 - torch.arange(logits.shape[1], device=logits.device)
