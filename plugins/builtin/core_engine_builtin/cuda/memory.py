"""How much of a card is left for the cache."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from core_engine.plugin import ConfigError

GIB = 2**30
HEADROOM = GIB // 2
"""Always left free, for what no measurement shows: kernels that load at their first use, and rounded allocations."""
SMALLER_STEPS = "lower max_num_batched_tokens or max_num_seqs, or set enforce_eager"


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """In bytes, with the weights loaded and no step running."""

    total: int
    free: int
    weights: int
    step: int
    """What the largest step and the graphs take on top."""

    def cache_budget(self, utilization: float) -> int:
        allowed = int(self.total * utilization) - self.weights - self.step
        possible = self.free - self.step - HEADROOM
        if min(allowed, possible) > 0:
            return min(allowed, possible)
        if possible > 0:
            least = math.floor(100 * (self.weights + self.step) / self.total + 1) / 100
            fix = f"raise gpu_memory_utilization to {least} or more"
        else:
            fix = "free the card, quantize the model or raise tensor_parallel_size"
        raise ConfigError(
            f"no memory is left for the KV cache: the weights take {self.weights / GIB:.2f} GiB and the largest step "
            f"{self.step / GIB:.2f} GiB. gpu_memory_utilization={utilization} allows "
            f"{self.total * utilization / GIB:.2f} of the card's {self.total / GIB:.2f} GiB, and "
            f"{self.free / GIB:.2f} GiB are free, of which {HEADROOM / GIB:.2f} must stay so\n"
            f"  fix: {fix}\n  or:  {SMALLER_STEPS}"
        )


def held(device: str) -> int:
    """What torch holds of the card, once it has given back all that it can."""
    torch.cuda.synchronize(device)
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def measure(device: str, worst_case: Callable[[], None], held_by_others: int) -> MemoryUse:
    before = held(device)
    free, total = torch.cuda.mem_get_info(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        worst_case()
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"the largest step does not fit in the {free / GIB:.2f} GiB that the weights leave free of the card's "
            f"{total / GIB:.2f} GiB\n  fix: {SMALLER_STEPS}"
        ) from error
    peak = torch.cuda.max_memory_reserved(device) - before
    kept = held(device) - before
    # Compiled kernels, graphs and NCCL's buffers are allocated behind torch's back.
    outside_torch = max(0, free - torch.cuda.mem_get_info(device)[0] - kept)
    return MemoryUse(total=total, free=free, weights=before - held_by_others, step=peak + outside_torch)
