"""The sampling operations, bound to their operands."""

from functools import partial
from itertools import cycle, islice, product

import torch
from torch import Tensor

from core_engine.contracts.kernels import Kernels
from core_engine.trials.kernels.operands import Operands
from core_engine.trials.kernels.operations import Call


def sample(kernels: Kernels, make: Operands, *, vocabulary: int, greedy: bool = False, **kind: bool) -> Call:
    """Each row has other settings."""
    filters = product((0.0, 0.05), (vocabulary, 1, 40), (1.0, 0.3, 0.9))
    rows = [
        (0.0 if row % 7 == 6 else (0.7, 1.5)[row % 2], *its, row * 0.618034 % 1)
        for row, its in enumerate(islice(cycle(filters), make.tokens))
    ]
    settings = None if greedy else make.constant("settings", torch.tensor(rows, dtype=torch.float32))
    results = {name: make.result(name, torch.int32) for name in ("tokens", "finite")}
    return partial(kernels.sample, logits=_logits(make, vocabulary, **kind), settings=settings, **results)


def best_tokens(kernels: Kernels, make: Operands, *, vocabulary: int, count: int, **kind: bool) -> Call:
    out = make.result("out", torch.int32, count)
    return partial(kernels.best_tokens, logits=_logits(make, vocabulary, **kind), out=out)


def rank_tokens(kernels: Kernels, make: Operands, *, vocabulary: int, count: int, **kind: bool) -> Call:
    tokens = make.constant("tokens", (torch.arange(make.tokens * count).view(-1, count) * 389 % vocabulary).int())
    results = {"ranks": make.result("ranks", torch.int32, count), "log_sums": make.result("log_sums", torch.float32)}
    return partial(kernels.rank_tokens, logits=_logits(make, vocabulary, **kind), tokens=tokens, **results)


def _logits(
    make: Operands, vocabulary: int, *, ties: bool = False, masked: bool = False, few: bool = False, bad: bool = False
) -> Tensor:
    """With `few`, each token that is left weighs so much that no rounding error moves a draw to its neighbour."""

    def change(logits: Tensor) -> Tensor:
        logits = logits.round() if ties else logits
        if masked:
            logits[:, torch.arange(vocabulary) % 5 != 3] = -torch.inf
        if few:
            logits[:, (vocabulary - 1 - torch.arange(vocabulary)) % (vocabulary // 50 + 1) != 0] = -torch.inf
        if bad:
            logits[0::4, -1], logits[1::4, 7], logits[2::4] = torch.nan, torch.inf, -torch.inf
        return logits

    return make.input("logits", vocabulary, size=2.0, change=change)


OPERATIONS = (sample, best_tokens, rank_tokens)
