"""Names the cause of wrong attention by making the usual mistakes on purpose and seeing which one fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from core_engine.trials.attention.tokens import Output
from core_engine.trials.tensors import wrong_elements


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One way to understand the contract."""

    scale: float
    window: int | None
    soft_cap: float | None
    sinks: Tensor | None
    lookahead: int = 0
    """How many positions past its own a query sees."""
    interleaved_heads: bool = False
    obeys_spans: bool = True


def likely_mistake(output: Output, expected: Tensor, tolerance: float) -> str | None:
    if output.found.isnan().all():
        return "`out` is not written, or is added to instead of overwritten, or every key is masked"
    wrong = wrong_elements(output.found, expected, tolerance).any(-1)
    for cause, reading in _mistakes(output):
        explained = ~wrong_elements(output.found, attend(output, reading), tolerance).any(-1)
        # Not all: a row that a wrong mask leaves empty, or lets past the sequence's end, can hold anything.
        if 2 * explained[wrong].sum() > wrong.sum() and explained[~wrong].all():
            return cause
    return None


def attend(output: Output, reading: Reading) -> Tensor:
    chunk, spec = output.chunk, output.spec
    heads = torch.arange(spec.num_heads)
    kv_heads = heads % spec.num_kv_heads if reading.interleaved_heads else heads * spec.num_kv_heads // spec.num_heads
    keys, values = output.tokens.key[: chunk.stop, kv_heads], output.tokens.value[: chunk.stop, kv_heads]
    scores = torch.einsum("qhd,khd->hqk", output.tokens.query[chunk.start : chunk.stop], keys) * reading.scale
    if reading.soft_cap is not None:
        scores = reading.soft_cap * torch.tanh(scores / reading.soft_cap)
    distance = torch.arange(chunk.start, chunk.stop)[:, None] - torch.arange(chunk.stop)
    last = torch.tensor((chunk if reading.obeys_spans else replace(chunk, spans=())).last_visible())
    hidden = torch.arange(chunk.stop) > last[:, None] + reading.lookahead
    hidden |= distance >= (chunk.stop if reading.window is None else reading.window)
    scores = scores.masked_fill(hidden, -torch.inf)
    if reading.sinks is not None:
        scores = torch.cat([scores, reading.sinks[:, None, None].expand(-1, len(distance), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : chunk.stop], values)


def _mistakes(output: Output) -> Iterator[tuple[str, Reading]]:
    spec, chunk = output.spec, output.chunk
    right = Reading(scale=spec.scale, window=spec.sliding_window, soft_cap=spec.soft_cap, sinks=output.sinks)
    if chunk.spans:
        yield "last_visible is ignored: the mask is causal inside a span", replace(right, obeys_spans=False)
    yield "there is no causal mask: queries see later tokens", replace(right, lookahead=chunk.stop)
    yield "the mask is off by one: a query sees the token after it", replace(right, lookahead=1)
    yield "the mask is off by one: a query does not see its own token", replace(right, lookahead=-1)
    yield (
        "the mask starts at position 0, but queries are a sequence's last tokens",
        replace(right, lookahead=-chunk.start),
    )
    yield "query head h uses KV head h % kv_heads; neighbours should share one", replace(right, interleaved_heads=True)
    if window := spec.sliding_window:
        yield "the sliding window is ignored", replace(right, window=None)
        yield "the sliding window is off by one: it shows a token too many", replace(right, window=window + 1)
        yield "the sliding window is off by one: it shows a token too few", replace(right, window=window - 1)
    if spec.soft_cap is not None:
        yield "the soft cap is ignored", replace(right, soft_cap=None)
    if (sinks := output.sinks) is not None:
        yield "the sinks are ignored", replace(right, sinks=None)
        yield "the sinks are scaled like the scores", replace(right, sinks=sinks * spec.scale)
        yield "the sinks are taken for powers of two", replace(right, sinks=sinks * math.log(2))
        if cap := spec.soft_cap:
            yield "the sinks are capped like the scores", replace(right, sinks=cap * (sinks / cap).tanh())
    scale = _best_scale(output, right)
    yield (
        f"wrong scale: scores are multiplied by {scale:.3g}, not spec.scale = {spec.scale:.3g}",
        replace(right, scale=scale),
    )


def _best_scale(output: Output, reading: Reading) -> float:
    """By a search that looks at a range eight times narrower each round."""

    def error(scale: float) -> float:
        return float((attend(output, replace(reading, scale=scale)) - output.found).nan_to_num().square().sum())

    best = reading.scale
    for zoom in range(7):
        best = min([best * 2 ** (step / 8**zoom) for step in range(-10, 11)], key=error)
    return best
