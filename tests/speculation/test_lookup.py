import random

from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.speculation import lookup
from core_engine.engine.speculation.lookup import PromptLookup, Repeats

from tests.engine.simulation import Simulation, make_request
from tests.engine.test_scheduler import HYBRID, ROOMY


class Counted(list):
    """Counts the tokens that are read."""

    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


class Decoding:
    """As much of a job as lookup reads."""

    def __init__(self, length, seed=0):
        self.tokens = Counted(random.Random(seed).choices(range(50_000), k=length))
        self.sequences = [Sequence(self.tokens)]


def following(repeats, count=4):
    repeats.catch_up(2048)
    return repeats.following(count) if repeats.chances(count) else None


def test_the_longest_match_wins_and_then_the_latest():
    tokens = [1, 2, 3, 4, 10, 11, 9, 3, 4, 20, 21, 8, 3, 4, 30, 31, 7]
    assert following(Repeats([*tokens, 1, 2, 3, 4], [4, 2]), 2) == [10, 11]
    assert following(Repeats([*tokens, 3, 4], [4, 2]), 2) == [30, 31]
    assert following(Repeats([*tokens, 4], [4, 2])) is None


def test_text_that_runs_out_goes_round_again():
    assert following(Repeats([9, 1, 2, 3, 1, 2], [2]), 7) == [3, 1, 2, 3, 1, 2, 3]


def test_a_copy_is_followed_past_a_line_that_stands_twice():
    original = [1, 2, 3, 50, 51, 52, 4, 5, 6, 50, 51, 52, 7, 8]
    repeats = Repeats(tokens := [*original, 1, 2], [2])
    for token in original[2:]:
        assert following(repeats, 1) == [token]
        tokens.append(token)


def test_chances_follow_what_would_have_been_right():
    def chance(next_token):
        repeats = Repeats(tokens := [1, 2, 3], [2])
        for number in range(50):
            tokens += [100 + number, 1, 2, next_token(number)]
        tokens += [99, 1, 2]
        repeats.catch_up(10)
        return repeats.chances(1)[0]

    assert chance(lambda number: 1000 + number) < 0.05 and chance(lambda _: 3) > 0.4


def test_a_step_reads_a_bounded_number_of_tokens_after_a_prompt_of_100_000():
    tokens = Counted(random.Random(0).choices(range(50_000), k=100_000))
    start, repeats, reads = tokens[:70], Repeats(tokens, [8, 4, 2]), []
    for token in start[:66]:
        tokens.append(token)
        tokens.reads, guesses = 0, following(repeats)
        reads.append(tokens.reads)
    assert guesses == start[66:] and max(reads) < 3 * 2100 and max(reads[50:]) < 25


def test_a_step_reads_a_bounded_number_of_tokens_after_many_steps_that_asked_for_no_guess():
    source, job = PromptLookup(8, 2, 8), Decoding(100)
    source.chances({job: 2})
    job.tokens += Decoding(20_000, seed=1).tokens
    job.tokens += job.tokens[-50:-40]
    job.tokens.reads = 0
    assert source.chances({job: 2})[job] and job.tokens.reads < 3 * 2100
    assert source.guess({job: 2}, None, None) == {job: job.tokens[-50:-48]}


def test_the_indexes_share_one_limit_and_keep_the_latest_text(monkeypatch):
    monkeypatch.setattr(lookup, "RUNS_INDEXED", 3000)
    monkeypatch.setattr(lookup, "TOKENS_INDEXED_IN_A_STEP", 128)
    source, jobs, rng = PromptLookup(8, 2, 8), [], random.Random(0)
    for seed in range(8):
        jobs.append(Decoding(3000, seed))
        for _ in range(20):
            for job in jobs:
                job.tokens += rng.choices(range(50_000), k=9)
            source.chances(dict.fromkeys(jobs, 8))
            assert sum(len(one._ends) for one in source._repeats.values()) < 2.2 * 3000
    for job in jobs:
        job.tokens += job.tokens[-9:-5]
    source.chances(dict.fromkeys(jobs, 8))
    assert source.guess(dict.fromkeys(jobs, 2), None, None) == {job: job.tokens[-9:-7] for job in jobs}


def test_a_batch_of_guesses_leaves_the_states_of_earlier_prompts_in_the_cache():
    simulation = Simulation(HYBRID, [400, 32], max_guesses=8, **ROOMY)

    def run(*requests):
        for request in requests:
            simulation.batcher.add(request)
        simulation.drain()
        return simulation.outputs[requests[0]][-1]

    earlier = [1, 2, 3, 4, 5] * 4 + [1]
    run(make_request(earlier, max_tokens=1))
    only_fives = {"max_tokens": 30, "min_tokens": 30, "stop_token_ids": [1, 2, 3, 4]}
    run(*(make_request([5, 5, 5], salt=str(number), **only_fives) for number in range(4)))
    assert simulation.batcher.stats().accepted_tokens > 50
    assert run(make_request(earlier, max_tokens=1)).num_cached_tokens == 20
