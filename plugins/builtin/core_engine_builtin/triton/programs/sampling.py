"""Choosing and ranking tokens, one program for each row of logits. Nothing is sorted.

A token's key is an integer that orders logits as their values do, without the LOW_BITS that their dtype lacks. The
filters keep the tokens whose key is above a cut, and those on it up to a last id. A cut is found two bits a pass.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**31))


@triton.jit
def _load(row, first, VOCAB: tl.constexpr, TILE: tl.constexpr):
    ids = first + tl.arange(0, TILE)
    return ids, tl.load(row + ids, ids < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _keys(logits, LOW_BITS: tl.constexpr):
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> LOW_BITS


@triton.jit
def _best_after(row, ceiling, last, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The best token that is worse than a logit and an id. NaN counts as infinity."""
    peaks, owners = tl.full((TILE,), -float("inf"), tl.float32), tl.full((TILE,), VOCAB, tl.int32)
    for first in range(0, VOCAB, TILE):
        ids, logits = _load(row, first, VOCAB, TILE)
        logits = tl.where(logits == logits, logits, float("inf"))
        better = (logits > peaks) | (owners >= VOCAB)
        if last is not None:
            better &= (logits < ceiling) | ((logits == ceiling) & (ids > last))
        peaks, owners = tl.where(better, logits, peaks), tl.where(better, ids, owners)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, owners, VOCAB), 0)


@triton.jit
def _masses(view, first, COUNT: tl.constexpr, FORM: tl.constexpr):
    """Ids, keys and each token's mass: one with COUNT, else its weight, or zero if a filter has dropped it."""
    row, peak, temperature, min_p, cut, last = view
    ids, logits = _load(row, first, FORM.vocab, FORM.tile)
    keys = _keys(logits, FORM.low_bits)
    if COUNT:
        masses = tl.where(ids < FORM.vocab, 1.0, 0.0)
    else:
        masses = tl.exp((logits - peak) * (1 / temperature))
        masses = tl.where((masses >= min_p) & ((keys > cut) | ((keys == cut) & (ids <= last))), masses, 0.0)
    return ids, keys, masses


@triton.jit
def _total(view, FORM: tl.constexpr):
    sums = tl.full((FORM.tile,), 0.0, tl.float32)
    for first in range(0, FORM.vocab, FORM.tile):
        sums += _masses(view, first, False, FORM)[2]
    return tl.sum(sums, 0)


@triton.jit
def _reach(view, target, tied_with, COUNT: tl.constexpr, FORM: tl.constexpr):
    """The first id at which the running mass passes `target`, or the last that has any.

    With a key in `tied_with`, only its tokens have mass, and reaching the target is enough.
    """
    start, before, running = 0, tl.full((), 0.0, tl.float32), tl.full((), 0.0, tl.float32)
    for first in range(0, FORM.vocab, FORM.tile):
        _, keys, masses = _masses(view, first, COUNT, FORM)
        mass = tl.sum(masses if tied_with is None else tl.where(keys == tied_with, masses, 0.0), 0)
        short = running <= target if tied_with is None else (running < target) | (running == 0)
        start, before = tl.where(short & (mass > 0), first, start), tl.where(short & (mass > 0), running, before)
        running += mass
    ids, keys, masses = _masses(view, start, COUNT, FORM)
    if tied_with is None:
        there = before + tl.cumsum(masses, 0) > target
    else:
        masses = tl.where(keys == tied_with, masses, 0.0)
        there = before + tl.cumsum(masses, 0) >= target
    return tl.minimum(
        tl.min(tl.where(there & (masses > 0), ids, FORM.vocab), 0), tl.max(tl.where(masses > 0, ids, 0), 0)
    )


@triton.jit
def _cut_holding(view, needed, COUNT: tl.constexpr, FORM: tl.constexpr):
    """The cut and the last id that keep the fewest best tokens whose mass is `needed`."""
    cut, above = tl.full((), LOWEST_KEY >> FORM.low_bits, tl.int32), tl.full((), 0.0, tl.float32)
    for shift in range(30 - FORM.low_bits, -1, -2):
        low = cut + (1 << shift)
        middle = low + (1 << shift)
        high = middle + (1 << shift)
        lows = tl.full((FORM.tile,), 0.0, tl.float32)
        middles, highs = lows, lows
        for first in range(0, FORM.vocab, FORM.tile):
            _, keys, masses = _masses(view, first, COUNT, FORM)
            lows += tl.where(keys >= low, masses, 0.0)
            middles += tl.where(keys >= middle, masses, 0.0)
            highs += tl.where(keys >= high, masses, 0.0)
        from_low, from_middle, from_high = tl.sum(lows, 0), tl.sum(middles, 0), tl.sum(highs, 0)
        cut = tl.where(from_low >= needed, low, cut)
        cut = tl.where(from_middle >= needed, middle, cut)
        cut = tl.where(from_high >= needed, high, cut)
        above = tl.where(from_high < needed, from_high, above)
        above = tl.where(from_middle < needed, from_middle, above)
        above = tl.where(from_low < needed, from_low, above)
    return cut, _reach(view, needed - above, cut, COUNT, FORM)


@triton.jit(do_not_specialize_on_alignment=["finite"])
def sample(logits, logits_stride, settings, settings_stride, tokens, finite, FORM: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * logits_stride
    peak, token = _best_after(row, None, None, FORM.vocab, FORM.tile)
    is_finite = tl.abs(peak) < float("inf")
    if settings is not None:
        own = settings + index * settings_stride
        temperature, min_p, top_k, top_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
        if is_finite & (temperature > 0):
            cut, last = tl.full((), LOWEST_KEY, tl.int32), tl.full((), 0, tl.int32)
            if top_k < FORM.vocab:
                cut, last = _cut_holding((row, peak, temperature, min_p, cut, last), top_k, True, FORM)
            if top_p < 1:
                view = row, peak, temperature, min_p, cut, last
                tighter, its_last = _cut_holding(view, tl.maximum(top_p * _total(view, FORM), 1.0), False, FORM)
                cut, last = tl.maximum(tighter, cut), tl.where(tighter < cut, last, its_last)  # lower only by rounding
            view = row, peak, temperature, min_p, cut, last
            token = _reach(view, tl.load(own + 4) * _total(view, FORM), None, False, FORM)
    tl.store(tokens + index, tl.where(is_finite, token, 0))
    tl.store(finite + index, is_finite.to(tl.int32))


@triton.jit(do_not_specialize=["count", "best_stride"], do_not_specialize_on_alignment=["best"])
def best_tokens(logits, logits_stride, best, best_stride, count, FORM: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    ceiling, last = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for place in range(count):
        ceiling, last = _best_after(logits + index * logits_stride, ceiling, last, FORM.vocab, FORM.tile)
        tl.store(best + index * best_stride + place, last)


@triton.jit(
    do_not_specialize=["tokens_stride", "ranks_stride"], do_not_specialize_on_alignment=["tokens", "ranks", "log_sums"]
)
def rank_tokens(logits, logits_stride, tokens, tokens_stride, ranks, ranks_stride, log_sums, FORM: tl.constexpr):
    index, place = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, token = logits + index * logits_stride, tl.load(tokens + index * tokens_stride + place)
    own, peak = tl.load(row + token).to(tl.float32), _best_after(row, None, None, FORM.vocab, FORM.tile)[0]
    ahead, sums = tl.full((FORM.tile,), 0, tl.int32), tl.full((FORM.tile,), 0.0, tl.float32)
    for first in range(0, FORM.vocab, FORM.tile):
        ids, values = _load(row, first, FORM.vocab, FORM.tile)
        ahead += ((values > own) | ((values == own) & (ids < token))).to(tl.int32)
        sums += tl.exp(values - peak)
    tl.store(ranks + index * ranks_stride + place, tl.sum(ahead, 0) + 1)
    tl.store(log_sums + index, peak + tl.log(tl.sum(sums, 0)), place == 0)
