"""From the user's settings and the free memory to the blocks of each pool, for a model and for its draft."""

import logging
from dataclasses import dataclass
from functools import cached_property

from core_engine.config.args import EngineArgs
from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import ConfigError
from core_engine.engine.cache import sizing
from core_engine.engine.cache.layout import CacheLayout, Group

logger = logging.getLogger(__name__)

Blocks = tuple[int, ...]
"""A number for each pool."""


@dataclass(frozen=True)
class ModelCaches:
    args: EngineArgs
    setup: ModelSetup
    block_bytes: Blocks

    @cached_property
    def layout(self) -> CacheLayout:
        model = self.setup.model
        return CacheLayout(
            block_size=self.setup.block_size,
            groups=tuple(Group(group.cache.window, group.pool) for group in model.cache_groups),
            has_state=model.has_state,
            rope_switch=model.spec.rope_switch,
            longest_span=model.spec.longest_span,
        )

    @property
    def bytes_for_the_longest(self) -> int:
        return self.total_bytes(self.layout.blocks_needed(self.setup.max_model_len))

    def total_bytes(self, num_blocks: Blocks) -> int:
        return sizing.total_bytes(num_blocks, self.block_bytes)

    def blocks_within(self, budget: int) -> Blocks:
        demand = sizing.Demand(
            length=self.setup.max_model_len,
            sequences=self.setup.max_sequences,
            step_tokens=self.setup.max_tokens,
            is_length_stated=self.args.max_model_len is not None,
            is_budget_stated=self.args.kv_cache_memory_bytes is not None,
        )
        return sizing.blocks_within(budget, self.block_bytes, self.layout, demand)

    def fit_length(self, num_blocks: Blocks) -> int:
        """The longest sequence that they hold, if that is long enough."""
        fits = self.layout.longest_sequence(num_blocks, self.setup.max_model_len)
        if fits >= (self.args.max_model_len or 2):
            return fits
        needed = self.layout.blocks_needed(self.args.max_model_len or 2)
        shorten = f"set max_model_len to {fits} or less, or " if fits >= 2 else ""
        raise ConfigError(
            f"the cache holds a sequence of {fits} tokens ({self.counted(num_blocks)}), and "
            f"max_model_len is {self.setup.max_model_len}\n  fix: {shorten}make room for "
            f"{self.counted(needed)} ({self.total_bytes(needed):,} bytes) or more with "
            "gpu_memory_utilization, kv_cache_memory_bytes or num_gpu_blocks_override"
        )

    def counted(self, num_blocks: Blocks) -> str:
        layout = self.layout
        paged = " + ".join(f"{count:,}" for count in num_blocks[: len(layout.groups_by_pool)])
        states = [f"{num_blocks[-1]:,} states"] * layout.has_state
        return " and ".join([f"{paged} blocks of {layout.block_size}"] * bool(paged) + states)

    def tokens_held(self, num_blocks: Blocks, max_model_len: int) -> int:
        """By the pools that grow with a sequence, if there are any."""
        layout = self.layout
        growing = layout.growing_pools or range(len(layout.groups_by_pool))
        held = (num_blocks[pool] * layout.block_size // layout.groups_by_pool[pool] for pool in growing)
        return min(held, default=num_blocks[-1] * max_model_len)


def requested_blocks(args: EngineArgs, models: list[ModelCaches]) -> list[Blocks] | None:
    """For the model and then any draft, if the user has said how large the cache is."""
    if (count := args.num_gpu_blocks_override) is not None:
        return [sizing.blocks_as_stated(count, one.block_bytes, one.layout) for one in models]
    return None if args.kv_cache_memory_bytes is None else _shared_out(args.kv_cache_memory_bytes, *models)


def pool_sizes(requested: list[Blocks] | None, budget: int, models: list[ModelCaches]) -> list[Blocks]:
    budget -= sum(sum(one.block_bytes) for one in models)  # for the null blocks
    if requested is None:
        return _shared_out(budget, *models)
    if (wanted := sum(map(ModelCaches.total_bytes, models, requested))) > budget:
        logger.warning("a cache of %d bytes was asked for, and free memory allows about %d", wanted, budget)
    return requested


def _shared_out(budget: int, main: ModelCaches, draft: ModelCaches | None = None) -> list[Blocks]:
    """In proportion to their needs. But a draft gets at most half, and none that a stated length needs."""
    if draft is None:
        return [main.blocks_within(budget)]
    needed, its_need = main.bytes_for_the_longest, draft.bytes_for_the_longest
    share = min(budget * its_need // (needed + its_need), budget // 2)
    its_blocks = draft.blocks_within(min(share, budget - needed) if main.args.max_model_len else share)
    return [main.blocks_within(budget - draft.total_bytes(its_blocks)), its_blocks]
