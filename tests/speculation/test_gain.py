"""How many guesses are made, on a made-up clock: a step takes 1, and each further row what the test says."""

import pytest
from core_engine.engine.speculation import speculator
from core_engine.engine.speculation.lookup import PromptLookup
from core_engine.engine.speculation.source import Source
from core_engine.engine.speculation.speculator import Speculator

from tests.engine.simulation import Simulation, make_request, result_of
from tests.engine.test_scheduler import FULL, ROOMY

TOKENS = 400
REPEATING = {"min_tokens": TOKENS, "stop_token_ids": [1, 2, 3, 4]}
RANDOM = {"ignore_eos": True}


class Timed(Simulation):
    def __init__(self, monkeypatch, row, source=None, **options):
        super().__init__(FULL, [4000], **ROOMY, **options)
        self.batcher.speculator = Speculator(self.scheduler, [source or PromptLookup(8, 2, 8)])
        self.row, self.time, self.ahead = row, 0.0, 0
        monkeypatch.setattr(speculator, "perf_counter", lambda: self.time)
        apply = self.batcher.apply

        def apply_later(plan, result):
            self.time += 1 + self.row * (plan.tokens - 1)
            self.ahead += plan.is_ahead
            return apply(plan, result)

        self.batcher.apply = apply_later

    def _launch(self, plan):
        """Without the checks of the cache, which take quadratic time."""
        self.batcher.speculator.add_guesses(plan, None)
        step = self.batcher.build_step(plan)
        prefixes = [(chunk.job.request.seed, at) for chunk in plan.chunks for at in range(chunk.start, chunk.stop)]
        self.in_flight.append((plan, result_of(step, prefixes)))

    def check_references(self):
        pass

    def speedup(self, text, jobs=1, prompt=1):
        start = self.time
        for seed in range(jobs):
            self.batcher.add(make_request([5] * prompt, max_tokens=TOKENS, seed=seed, **text))
        self.drain()
        return (TOKENS * (1 + self.row * (jobs - 1)) + self.row * jobs * (prompt - 1)) / (self.time - start)


class Oracle(Source):
    """A draft that is always right about the repeating text."""

    most, usual_cost = 4, 0.2

    def __init__(self, cost):
        self.cost, self.clock, self.has_read = cost, None, False

    def chances(self, limits):
        return {job: [0.95] * limit for job, limit in limits.items()}

    def backlog(self, job):
        return 0 if self.has_read else len(job.sequences[0].token_ids)

    def guess(self, counts, plan, run):
        self.clock.time += self.cost * (max(counts.values()) + self.clock.row * sum(map(self.backlog, counts)))
        self.has_read = True
        return {job: [5] * count for job, count in counts.items()}

    def forget(self, *, everything=False):
        pass


@pytest.mark.parametrize(("row", "least"), [(0.02, 6), (0.2, 3), (1.0, 0.98), (2.0, 0.9)])
def test_repeating_text_gains_what_rows_allow(monkeypatch, row, least):
    assert Timed(monkeypatch, row).speedup(REPEATING) > least


@pytest.mark.parametrize(("row", "jobs"), [(0.02, 1), (0.2, 1), (1.0, 1), (0.2, 8), (1.0, 8)])
def test_text_with_many_false_matches_loses_under_two_percent(monkeypatch, row, jobs):
    assert Timed(monkeypatch, row).speedup(RANDOM, jobs) > 0.98


def test_guessing_comes_back_when_rows_get_cheap_again(monkeypatch):
    simulation = Timed(monkeypatch, 2.0)
    simulation.speedup(REPEATING)
    simulation.row = 0.02
    assert [simulation.speedup(REPEATING) for _ in range(3)][-1] > 6


def test_steps_run_ahead_unless_guessing_pays(monkeypatch):
    simulation = Timed(monkeypatch, 0.5, run_ahead=True)
    simulation.speedup(RANDOM, jobs=9)
    assert simulation.ahead > 0.98 * TOKENS
    assert Timed(monkeypatch, 0.02, run_ahead=True).speedup(REPEATING) > 6


@pytest.mark.parametrize(("cost", "least"), [(0.1, 2.5), (1.5, 0.97)])
def test_a_draft_is_used_if_it_is_quick_enough(monkeypatch, cost, least):
    draft = Oracle(cost)
    draft.clock = Timed(monkeypatch, 0.05, draft)
    assert draft.clock.speedup(REPEATING) > least


@pytest.mark.parametrize(("prompt", "is_read"), [(100, True), (8000, False)])
def test_a_draft_reads_a_prompt_only_for_a_reply_that_is_long_enough_to_pay(monkeypatch, prompt, is_read):
    draft = Oracle(0.2)
    draft.clock = Timed(monkeypatch, 0.3, draft)
    draft.clock.speedup(REPEATING, prompt=prompt)
    assert draft.has_read == is_read


def test_the_time_for_reading_prompts_is_not_taken_for_that_of_guessing(monkeypatch):
    class Rereading(Oracle):
        def guess(self, counts, plan, run):
            guesses = super().guess(counts, plan, run)
            steps.append(self.has_read)
            self.has_read = len(steps) > 3  # as after short replies, each to a new prompt
            return guesses

    steps, draft = [], Rereading(0.2)
    draft.clock = Timed(monkeypatch, 0.3, draft)
    draft.clock.speedup(REPEATING, prompt=100)
    assert len(steps) > TOKENS / 8


def test_a_draft_reads_a_prompt_no_sooner_where_steps_could_run_ahead_and_do_not(monkeypatch):
    def time_taken(run_ahead):
        draft = Oracle(0.2)
        draft.clock = Timed(monkeypatch, 0.3, draft, run_ahead=run_ahead)
        draft.clock.speedup({**REPEATING, "presence_penalty": 0.1}, prompt=500)
        assert draft.has_read and not draft.clock.ahead
        return draft.clock.time

    assert time_taken(True) == time_taken(False)
