import random
from dataclasses import replace
from itertools import pairwise

import pytest
from core_engine.engine.cache.block_pool import BlockPool
from core_engine.engine.cache.layout import CacheLayout, Group
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.cache.states import States
from core_engine.engine.scheduling.beam_search import worst_case_blocks

from tests.engine.simulation import VOCABULARY, Simulation, make_request

FULL = CacheLayout(block_size=4, groups=(Group(),))
HYBRID = replace(FULL, has_state=True)
ROOMY = {"max_sequences": 64, "max_tokens": 1000}


def random_request(rng, stems):
    stem = rng.choice(stems)
    prompt = stem[: rng.randint(0, len(stem))] + rng.choices(range(VOCABULARY), k=rng.randint(1, 4))
    max_tokens = rng.randint(1, 14)
    options = rng.choice(
        [
            {"temperature": 0},
            {},
            {},
            {"n": rng.randint(2, 6)},
            {"n": 2, "best_of": 4},
            {"use_beam_search": True, "n": 2, "best_of": rng.randint(2, 4), "early_stopping": rng.random() < 0.5},
        ]
    )
    return make_request(
        prompt,
        salt=rng.choice(["", "", "tenant"]),
        stream=rng.random() < 0.5,
        seed=rng.randrange(1000),
        owner=rng.choice("aab"),
        group=rng.randrange(3),
        priority=rng.choice([0, 0, -1, 1]),
        max_tokens=max_tokens,
        min_tokens=rng.choice([0, 0, max_tokens // 2]),
        ignore_eos=rng.random() < 0.7,
        stop=rng.choice([None, None, ["bcd", "ee"]]),
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.choice([None, None, 0]),
        **options,
    )


def blocks_for(request, layout):
    if request.params.use_beam_search:
        return worst_case_blocks(request, layout)
    return layout.blocks_needed(len(request.prompt_token_ids) + request.max_tokens - 1)


def alone(request):
    simulation = Simulation(FULL, [1000], prefix_caching=False, **ROOMY)
    simulation.batcher.add(request)
    simulation.drain()
    return simulation.outputs[request][-1]


def run_scenario(seed, kind="paged"):
    """Arrivals, forks, aborts, windows and preemption in a pool that barely holds the largest request."""
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (rng.randint(1, 9),), (5, None), (3, 3, 8)])
    groups = tuple(Group(window, number * (kind == "two shapes")) for number, window in enumerate(windows))
    layout = CacheLayout(
        block_size=rng.choice([1, 2, 4]),
        groups=() if kind == "states alone" else groups,
        has_state="states" in kind,
        rope_switch=rng.randint(4, 20) if kind == "rope switch" else None,
    )
    stems = [rng.choices(range(VOCABULARY), k=18), rng.choices(range(2), k=18)]
    requests = [random_request(rng, stems) for _ in range(12)]
    simulation = Simulation(
        layout,
        [
            max(needs) + rng.choice([0, 0, 1, 5, 40])
            for needs in zip(*(blocks_for(r, layout) for r in requests), strict=True)
        ],
        prefix_caching=rng.random() < 0.8,
        run_ahead=rng.random() < 0.5,
        max_sequences=rng.choice([4, 5, 16]),
        max_tokens=rng.choice([1, 3, 8, 64]),
        max_guesses=rng.choice([0, 0, 6]),
    )
    aborted = set()
    for index, request in enumerate(requests):
        simulation.batcher.add(request)
        while simulation.busy and rng.random() < 0.7:
            simulation.step()
        if rng.random() < 0.15:
            aborted.add(victim := rng.choice(requests[: index + 1]))
            simulation.record(simulation.batcher.abort(victim))
            simulation.check_references()
    simulation.drain()

    for request in requests:
        last = simulation.outputs[request][-1]
        assert last.finished
        if request not in aborted:
            expected = alone(request)
            assert (last.outputs, last.prompt_logprobs) == (expected.outputs, expected.prompt_logprobs)
        for before, after in pairwise(simulation.outputs[request]):
            for old, new in zip(before.outputs, after.outputs, strict=False):
                assert new.text.startswith(old.text)
                assert new.token_ids[: len(old.token_ids)] == old.token_ids
    return simulation


@pytest.mark.parametrize("seeds", [50, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["paged", "two shapes", "states", "states alone", "rope switch"])
def test_any_mix_of_requests_reads_the_right_slots_and_returns_every_block(kind, seeds):
    stats = [run_scenario(seed, kind).batcher.stats() for seed in range(seeds)]
    assert sum(each.preemptions for each in stats) > seeds / 5
    assert sum(each.prefix_cache_hits for each in stats) > seeds
    assert sum(each.guessed_tokens for each in stats) > sum(each.accepted_tokens for each in stats) > 0


def test_the_property_test_catches_a_double_free(monkeypatch):
    release = BlockPool.release

    def release_shared_blocks_twice(pool, block):
        for _ in range(min(2, pool.references.get(block, 0))):
            release(pool, block)

    monkeypatch.setattr(BlockPool, "release", release_shared_blocks_twice)
    with pytest.raises(AssertionError, match="references differ"):
        for seed in range(10):
            run_scenario(seed)


def test_the_property_test_catches_a_stale_cache_hit(monkeypatch):
    allocate = BlockPool.allocate

    def allocate_and_keep_the_old_key(pool):
        index = dict(pool._block_by_key)
        block = allocate(pool)
        pool._block_by_key = index
        return block

    monkeypatch.setattr(BlockPool, "allocate", allocate_and_keep_the_old_key)
    monkeypatch.setattr(
        BlockPool, "find", lambda pool, key: b if (b := pool._block_by_key.get(key)) in pool.references else None
    )
    with pytest.raises(AssertionError, match=r"holds another token|a block twice"):
        for seed in range(50):
            run_scenario(seed)


def test_the_property_test_catches_a_state_that_is_not_taken_back_after_a_wrong_guess(monkeypatch):
    commit = States.commit

    def commit_without_going_back(states, sequence, computed):
        if sequence.is_guessing and computed in sequence.snapshots:
            states._pool.release(sequence.snapshots.pop(computed))
        commit(states, sequence, computed)

    monkeypatch.setattr(States, "commit", commit_without_going_back)
    with pytest.raises(AssertionError, match="a state is another's"):
        for seed in range(50):
            run_scenario(seed, "states")


def turn(simulation, prompt, max_tokens=1):
    """The reply, and how much of the prompt came from the cache."""
    simulation.batcher.add(request := make_request(prompt, max_tokens=max_tokens, ignore_eos=True))
    simulation.drain()
    result = simulation.outputs[request][-1]
    return list(result.outputs[0].token_ids), result.num_cached_tokens


@pytest.mark.parametrize("options", [{}, {"run_ahead": True}, {"max_guesses": 4}])
def test_a_state_is_found_again_at_the_end_of_a_prompt_and_of_its_reply(options):
    simulation, prompt = Simulation(HYBRID, [1000, 12], **ROOMY, **options), [1, 2, 3] * 30
    reply, _ = turn(simulation, prompt, 200)
    assert turn(simulation, [*prompt, *reply, 4, 5])[1] == 288
    assert turn(simulation, prompt)[1] == 88
    assert turn(simulation, [*prompt[:-5], 4, 5, 4, 5, 4, 5])[1] == 72  # the template rewrote the prompt's end


def test_a_long_reply_evicts_no_other_conversations_snapshots():
    simulation = Simulation(HYBRID, [1000, 8], **ROOMY)
    turn(simulation, [1] * 41)
    turn(simulation, [2] * 41, 400)
    assert turn(simulation, [1] * 50)[1] == 40


def test_a_snapshot_is_taken_where_two_prompts_part_ways():
    simulation, system = Simulation(HYBRID, [1000, 20], **ROOMY), [1, 2] * 20
    assert [turn(simulation, system + [token] * 50)[1] for token in (3, 4, 5)] == [0, 0, 40]


def test_a_window_bounds_the_cache_however_long_the_text():
    layout = CacheLayout(block_size=4, groups=(Group(8),))
    simulation = Simulation(layout, [3], **ROOMY)
    request = make_request([1, 2, 3] * 100, max_tokens=200, ignore_eos=True)
    simulation.batcher.add(request)
    simulation.drain()
    assert len(simulation.outputs[request][-1].outputs[0].token_ids) == 200
    assert layout.longest_sequence([3], 100_000) == 100_000


def test_the_least_recently_used_prefix_is_evicted_first():
    simulation = Simulation(FULL, [7], **ROOMY)

    def cached_tokens(token):
        simulation.batcher.add(request := make_request([token] * 9, max_tokens=1))
        simulation.drain()
        return simulation.outputs[request][-1].num_cached_tokens

    assert [cached_tokens(token) for token in (1, 2, 3, 1, 4, 1, 2)] == [0, 0, 0, 8, 0, 8, 0]


def test_a_block_is_named_by_its_salt_and_all_that_precedes_it():
    sequences = [Sequence([1, 2, 3, 4]), Sequence([2, 1, 3, 4]), Sequence([1, 2, 3, 4], "a"), Sequence([3, 4, 3, 4])]
    digests = [sequence.digest(1, 2) for sequence in sequences] + [sequences[3].digest(0, 2)]
    assert len(set(digests)) == 5


def test_samples_share_their_prompts_blocks():
    simulation = Simulation(FULL, [100], **ROOMY)
    simulation.batcher.add(make_request([1] * 41, n=8, max_tokens=3, ignore_eos=True))
    simulation.step()
    simulation.step()
    assert simulation.batcher.stats().blocks_used == 10 + 8


def test_steady_decoding_is_planned_a_step_ahead():
    simulation = Simulation(FULL, [100], run_ahead=True, **ROOMY)
    simulation.batcher.add(make_request([1, 2], max_tokens=5, ignore_eos=True))
    depths = []
    while simulation.busy:
        simulation.step()
        depths.append(len(simulation.in_flight))
    assert depths == [1, 1, 1, 1, 0]
