import random
from dataclasses import replace

import pytest
from core_engine.engine.cache.layout import CacheLayout, Group

from tests.engine.simulation import VOCABULARY, Simulation, make_request
from tests.engine.test_scheduler import FULL, ROOMY, alone, blocks_for, random_request

LONGEST = 9


def random_spans(rng, length):
    spans, start = [], rng.choice([0, 3])
    while (stop := start + rng.choice([2, LONGEST])) <= length:
        spans.append(range(start, stop))
        start = stop + rng.choice([0, 2])
    return tuple(spans)


@pytest.mark.parametrize("seed", range(60))
def test_spans_stay_whole_in_the_smallest_step_and_pool_that_hold_them(seed):
    rng = random.Random(seed)
    groups = tuple(map(Group, rng.choice([(None,), (3,), (5, None)])))
    layout = CacheLayout(block_size=rng.choice([1, 2, 4]), groups=groups, longest_span=LONGEST)
    stems = [rng.choices(range(VOCABULARY), k=30) for _ in range(2)]
    requests = [random_request(rng, stems) for _ in range(10)]
    requests = [replace(one, spans=random_spans(rng, len(one.prompt_token_ids))) for one in requests]
    blocks = max(blocks_for(request, layout)[0] for request in requests) * rng.choice([1, 1, 4])
    simulation = Simulation(layout, [blocks], max_sequences=6, max_tokens=LONGEST, run_ahead=rng.random() < 0.5)
    for request in requests:
        simulation.batcher.add(request)
        simulation.step()
    simulation.drain()
    for request in requests:
        found, expected = simulation.outputs[request][-1], alone(request)
        assert [one.token_ids for one in found.outputs] == [one.token_ids for one in expected.outputs]


@pytest.mark.parametrize(("same_tokens", "reused"), [(13, 4), (15, 4), (16, 16)])
def test_a_prefix_is_reused_up_to_a_span_or_past_it_but_never_into_it(same_tokens, reused):
    simulation = Simulation(FULL, [100], **ROOMY)
    for prompt in ([1] * 20, [1] * same_tokens + [2] * (20 - same_tokens)):
        simulation.batcher.add(request := make_request(prompt, spans=(range(5, 14),), max_tokens=1))
        simulation.drain()
    assert simulation.outputs[request][-1].num_cached_tokens == reused
