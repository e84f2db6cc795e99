import random
from collections import Counter
from itertools import count, pairwise

import pytest
from core_engine import EngineError, RequestError, RequestOutput
from core_engine.engine.cache.layout import CacheLayout, Group
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.output.completion import Completion
from core_engine.engine.output.generation import Generation
from core_engine.engine.outputs import ReplicaStats
from core_engine.engine.scheduling.batcher import Batcher
from core_engine.engine.supervisor import STEADY_SECONDS

from tests.engine.fleet import POISON, Fleet
from tests.engine.simulation import VOCABULARY, make_request
from tests.engine.test_scheduler import FULL, ROOMY, alone, blocks_for, random_request


@pytest.fixture(autouse=True)
def _no_log(monkeypatch):
    monkeypatch.setattr("core_engine.engine.supervisor.logger.disabled", True)


def run_scenario(seed):
    """Crashes, hangs, failed starts, poison, aborts and preemption, with the threads' turns in any order."""
    rng, seen = random.Random(seed), Counter()
    layout = CacheLayout(block_size=rng.choice([1, 2, 4]), groups=(Group(),), has_state=rng.random() < 0.3)
    stems = [rng.choices(range(VOCABULARY), k=18), rng.choices(range(2), k=18)]
    requests = [random_request(rng, stems) for _ in range(12)]
    poisoned = {request for request in requests if request.params.prompt_logprobs is None and rng.random() < 0.07}
    for request in poisoned:
        request.prompt_token_ids[rng.randrange(len(request.prompt_token_ids))] = POISON
    needs = zip(*(blocks_for(request, layout) for request in requests), strict=True)
    fleet = Fleet(
        layout,
        [max(need) + rng.choice([0, 1, 5, 40]) for need in needs],
        replicas=rng.choice([1, 1, 2, 3]),
        max_restarts=rng.choice([0, 2, 1000, 1000, 1000]),
        run_ahead=rng.random() < 0.5,
        max_sequences=rng.choice([4, 5, 16]),
        max_tokens=rng.choice([1, 3, 8, 64]),
        max_guesses=rng.choice([0, 0, 6]),
    )
    accepted, aborted, unsent = [], set(), requests.copy()
    for _ in range(300):
        index, event = rng.randrange(len(fleet.replicas)), rng.random()
        if event < 0.06 and unsent and not fleet.dispatcher.failure:
            accepted.append(unsent.pop())
            fleet.submit(accepted[-1])
        elif 0.06 < event < 0.07 and accepted:
            aborted.add(victim := rng.choice(accepted))
            fleet.dispatcher.cancel(victim)
        elif 0.07 < event < 0.095:
            fleet.workers[index].fault = rng.choice(["crash", "crash", "hang"])
            fleet.failing_starts += rng.random() < 0.2
        elif 0.1 < event < 0.3:
            fleet.next_timer()
        else:
            fleet.replicas[index].turn(0)
    fleet.drain()

    assert set(fleet.outcomes) == set(accepted) and not fleet.wrong_states
    assert not [death for death in fleet.deaths if "a step failed" in str(death.error)]
    for request in accepted:
        last = fleet.last(request)
        if isinstance(last, RequestError):
            # Faults that meet a suspect again and again cannot be told from those that it causes.
            assert (request in poisoned or fleet.hangs_alone[request] >= 2) and "a stack" not in str(last)
            seen["blamed"] += 1
        elif isinstance(last, EngineError):
            assert last is fleet.dispatcher.failure
            seen["given up"] += 1
        elif request not in aborted:
            expected = request not in poisoned and alone(request)
            assert (last.outputs, last.prompt_logprobs) == (expected.outputs, expected.prompt_logprobs)
            seen["answered"] += 1
        for before, after in pairwise(one for one in fleet.outcomes[request] if isinstance(one, RequestOutput)):
            for old, new in zip(before.outputs, after.outputs, strict=False):
                assert new.text.startswith(old.text) and new.token_ids[: len(old.token_ids)] == old.token_ids
    for batcher in fleet.batchers:
        assert not (batcher.stats().blocks_used or batcher.scheduler.running or batcher.scheduler.waiting)
        seen["preemptions"] += batcher.stats().preemptions
    alive = [fleet.workers[index] for index, stats in enumerate(fleet.stats()) if stats.state == "ready"]
    assert {one for one in fleet.all_workers if not one.is_closed} == set(alive)
    return seen + Counter(restarts=sum(stats.restarts for stats in fleet.stats()))


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 3000), marks=pytest.mark.slow)])
def test_whatever_dies_every_request_ends_once_with_its_own_answer_or_an_error(seeds):
    seen = sum(map(run_scenario, seeds), Counter())
    assert seen["answered"] > 5 * len(seeds) and seen["restarts"] > 2 * len(seeds)
    assert min(seen["blamed"], seen["given up"], seen["preemptions"]) > len(seeds) / 10


def test_the_simulation_catches_a_request_that_counts_on_a_dead_workers_cache(monkeypatch):
    def keep_the_cache(sequence, salt):
        sequence.salt = salt

    monkeypatch.setattr("core_engine.engine.cache.manager.CacheManager.emptied", lambda cache: cache)
    monkeypatch.setattr(Sequence, "start_over", keep_the_cache)
    with pytest.raises(AssertionError):
        for seed in range(10):
            run_scenario(seed)


def plain(length=20, **options):
    return make_request([1, 2, 3], max_tokens=length, ignore_eos=True, stream=True, **options)


def served(**options):
    fleet = Fleet(FULL, [1000], **ROOMY, **options)
    fleet.submit(plain(2))
    fleet.drain()
    return fleet


def kill(fleet, replica=0):
    fleet.workers[replica].fault = "crash"
    fleet.turn()


@pytest.mark.parametrize("replicas", [1, 2])
def test_requests_that_crash_workers_fail_alone_however_often_they_come(replicas):
    fleet = served(replicas=replicas, max_restarts=1)
    for company in (6, 0, 0, 0, 0, 6):
        others, poison = [plain(seed=seed) for seed in range(company)], make_request([1, POISON])
        before = len(fleet.deaths)
        fleet.submit(*others[:3], poison, *others[3:])
        fleet.drain()
        assert isinstance(fleet.last(poison), RequestError) and "the crash in short" in str(fleet.last(poison))
        assert [fleet.last(one).outputs for one in others] == [alone(one).outputs for one in others]
        assert len(fleet.deaths) - before == 3
    assert {stats.state for stats in fleet.stats()} == {"ready"}


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_suspect_whose_worker_is_killed_again_is_not_blamed_and_uses_up_no_restart(replicas):
    fleet, request = served(replicas=replicas, max_restarts=1), plain(60)
    fleet.submit(request)
    for _ in range(3):
        fleet.time += STEADY_SECONDS
        fleet.turn(8)
        for is_trial in (False, True):
            before = len(fleet.deaths)
            fleet.kills_in_a_step = 1
            while len(fleet.deaths) == before:
                fleet.turn()
            assert fleet.deaths[-1].has_suspect == is_trial
            while fleet.timers:
                fleet.next_timer()
    fleet.drain()
    assert fleet.last(request).outputs == alone(request).outputs


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("crashes", [1, 2])
def test_a_client_that_hangs_up_before_it_is_blamed_uses_up_no_restarts(replicas, crashes):
    fleet = served(replicas=replicas, max_restarts=1)
    for _ in range(6):
        before = len(fleet.deaths)
        fleet.submit(poison := make_request([1, POISON]))
        while len(fleet.deaths) < before + crashes:
            fleet.next_timer()
            fleet.turn()
        fleet.dispatcher.cancel(poison)
        fleet.drain()
        assert {stats.state for stats in fleet.stats()} == {"ready"}


def test_a_replica_that_crashes_on_what_another_answers_is_given_up():
    fleet = served(replicas=2, max_restarts=2)
    for _ in range(4):
        fleet.submit(*(requests := [plain(2, seed=seed) for seed in range(8)]))
        fleet.kills_in_a_step = int(fleet.stats()[0].state == "ready")
        fleet.replicas[0].turn(0)
        fleet.replicas[0].turn(0)
        fleet.drain()
        assert all(fleet.last(one).outputs == alone(one).outputs for one in requests)
    assert [stats.state for stats in fleet.stats()] == ["failed", "ready"]


def test_workers_that_crash_on_everything_are_given_up():
    fleet, requests = Fleet(FULL, [1000], **ROOMY), [make_request([POISON]) for _ in range(100)]
    fleet.submit(*requests)
    fleet.drain()
    assert len(fleet.deaths) == 11 and "max_restarts is 5" in str(fleet.last(requests[-1]))


def test_a_lone_stream_outlasts_many_kills_and_computes_no_token_twice():
    fleet, request = served(max_restarts=1), plain(100)
    fleet.submit(request)
    for _ in range(8):
        fleet.time += STEADY_SECONDS
        fleet.turn(6)
        kill(fleet)
        assert not fleet.is_ready
        while fleet.timers:
            fleet.next_timer()
    fleet.drain()
    assert [len(one.outputs[0].token_ids) for one in fleet.outcomes[request]] == list(range(1, 101))
    assert fleet.last(request).outputs == alone(request).outputs
    assert fleet.stats() == (ReplicaStats("ready", 8),)


def test_a_stream_goes_on_at_another_replica_before_its_own_is_back():
    fleet, request = Fleet(FULL, [1000], replicas=2, **ROOMY), plain()
    fleet.submit(request)
    fleet.turn(5)
    kill(fleet)
    fleet.turn(30)
    assert fleet.last(request).outputs == alone(request).outputs
    assert fleet.is_ready and fleet.stats() == (ReplicaStats("restarting", 0), ReplicaStats("ready", 0))


def test_restarts_back_off_and_then_end_with_every_request():
    fleet, request = served(max_restarts=8), plain()
    fleet.failing_starts = 100
    kill(fleet)
    fleet.submit(request)
    fleet.drain()
    assert [later - earlier for earlier, later in pairwise(fleet.starts)] == [0, 1, 2, 4, 8, 16, 30, 30]
    assert fleet.stats() == (ReplicaStats("failed", 0),) and "no memory" in str(fleet.last(request))
    with pytest.raises(EngineError, match="has stopped"):
        fleet.submit(plain())


def test_a_request_can_be_aborted_while_no_replica_has_workers():
    fleet, begun, new = served(), plain(), plain()
    fleet.submit(begun)
    fleet.turn(4)
    kill(fleet)
    fleet.submit(new)
    for request in (begun, new):
        fleet.dispatcher.cancel(request)
    fleet.turn(2)
    lasts = [fleet.last(request).outputs[0] for request in (begun, new)]
    assert [(last.finish_reason, len(last.token_ids)) for last in lasts] == [("abort", 3), ("abort", 0)]


def fail_call(monkeypatch, owner, name, victim, number):
    """The method raises at the victim's call of that number, quoting the victim."""
    real, numbers = getattr(owner, name), count()

    def method(self, *arguments):
        if (getattr(self, "request", None) or self._request) is victim and next(numbers) == number:
            raise ValueError("the victim's secret")
        return real(self, *arguments)

    monkeypatch.setattr(owner, name, method)


@pytest.mark.parametrize("run_ahead", [False, True])
@pytest.mark.parametrize("options", [{}, {"n": 3}, {"n": 3, "use_beam_search": True, "temperature": 0}])
@pytest.mark.parametrize(
    ("owner", "name", "number"),
    [(Completion, "append", 1), (Completion, "append", 5), (Completion, "finish", 0), (Generation, "output", 2)],
)
def test_a_fault_in_one_requests_output_fails_it_alone(monkeypatch, caplog, run_ahead, options, owner, name, number):
    fleet = Fleet(FULL, [1000], run_ahead=run_ahead, **ROOMY)
    before, victim, after = plain(8, owner="a"), plain(8, owner="b", **options), plain(8, owner="c", seed=1)
    fail_call(monkeypatch, owner, name, victim, number)
    fleet.submit(before, victim, after)
    fleet.drain()
    assert "ValueError" in str(fleet.last(victim)) and "the victim's secret" in caplog.text
    assert [fleet.last(one).outputs for one in (before, after)] == [alone(one).outputs for one in (before, after)]
    assert not fleet.deaths and not fleet.batchers[0].stats().blocks_used


def test_a_fault_in_an_aborted_requests_last_output_restarts_nothing(monkeypatch):
    fleet, victim = served(), plain()
    fail_call(monkeypatch, Completion, "finish", victim, 0)
    fleet.submit(victim)
    fleet.turn(3)
    fleet.dispatcher.cancel(victim)
    fleet.drain()
    assert "ValueError" in str(fleet.last(victim)) and not fleet.deaths and not fleet.batchers[0].stats().blocks_used


def test_a_fault_in_the_driver_fails_the_requests_that_it_left_half_changed_and_no_others(monkeypatch):
    fleet = Fleet(FULL, [1000], max_sequences=1, max_tokens=64)
    running, waiting = plain(), plain()
    fleet.submit(running, waiting)
    fleet.turn(3)
    with monkeypatch.context() as patch:
        patch.setattr(Batcher, "apply", lambda *_: int("a secret"))
        fleet.turn()
    fleet.drain()
    assert "ValueError" in str(fleet.last(running)) and "secret" not in str(fleet.last(running))
    assert fleet.last(waiting).outputs == alone(waiting).outputs
