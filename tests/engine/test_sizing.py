import random
from operator import ge

from core_engine.engine.cache.layout import CacheLayout, Group
from core_engine.engine.cache.sizing import Demand, blocks_within, total_bytes

HYBRID = CacheLayout(block_size=16, groups=(Group(),), has_state=True)


def test_any_budget_is_kept_and_a_stated_length_that_fits_it_is_held():
    rng = random.Random(0)
    for _ in range(500):
        groups = rng.choice([(Group(),), (Group(40), Group(None, 1)), (Group(40), Group()), (Group(40),), ()])
        layout = CacheLayout(block_size=16, groups=groups, has_state=not groups or rng.random() < 0.5)
        sizes = [rng.randint(1, 5000) for _ in layout.blocks_needed(1)]
        budget, length = int(10 ** rng.uniform(2, 8)), rng.randint(2, 20_000)
        stated = {"is_length_stated": rng.random() < 0.5, "is_budget_stated": rng.random() < 0.5}
        demand = Demand(length=length, sequences=rng.choice([1, 256]), step_tokens=512, **stated)
        blocks = blocks_within(budget, sizes, layout, demand)
        assert total_bytes(blocks, sizes) <= budget
        needed = layout.blocks_needed(length if demand.is_length_stated else 1)
        assert all(map(ge, blocks, needed)) == (total_bytes(needed, sizes) <= budget)


def test_a_stated_budget_goes_to_blocks_once_there_are_states_enough():
    demand = Demand(length=64, sequences=32, step_tokens=512, is_budget_stated=True)
    assert blocks_within(10**6, [100, 10], HYBRID, demand) == ((10**6 - 1280) // 100, 4 * 32)
