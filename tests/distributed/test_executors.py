"""What mp and ray both promise, shown with a stand-in for the model."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import attrgetter, methodcaller

import pytest
from core_engine import ConfigError, EngineError
from core_engine.executors.remote import SETTLE_SECONDS

from tests.distributed.hosts import ROOT, is_gone, wait_for
from tests.distributed.stand_in import PID, running


def test_ranks_answer_in_order_and_are_closed_with_their_executor(backend, tmp_path):
    with running(backend, setup=tmp_path) as executor:
        first, second = executor.broadcast(call=attrgetter("placement"))
        pids = executor.broadcast(call=PID)
        executor.check_health()
    assert (first.rank, second.rank, first.workers_on_host) == (0, 1, 2)
    assert first.rendezvous == second.rendezvous and first.rendezvous.startswith("file://")
    assert len({os.getpid(), *pids}) == 3 and all(map(is_gone, pids))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["closed-0", "closed-1"]
    executor.close()


def test_two_steps_larger_than_any_socket_buffer_may_be_in_flight(backend):
    payloads = [bytes([index]) * 20_000_000 for index in range(2)]
    with running(backend) as executor:
        for payload in payloads:
            executor.submit(step=methodcaller("echo", payload))
        assert [executor.collect(), executor.collect()] == payloads


@pytest.mark.parametrize(
    ("device_type", "history"),
    [("cpu", ["launch", "finish", "launch", "finish"]), ("cuda", ["launch", "launch", "finish", "finish"])],
)
@pytest.mark.thinned(2)
def test_only_a_device_that_runs_on_its_own_launches_a_step_ahead(backend, device_type, history):
    with running(backend, device_type=device_type) as executor:
        executor.submit(step=methodcaller("echo", 1))
        executor.submit(step=methodcaller("echo", 2))
        assert [executor.collect(), executor.collect()] == [1, 2]
        assert executor.broadcast(call=attrgetter("history")) == [history, history]


def test_a_workers_exception_arrives_with_its_traceback_and_a_deliberate_one_as_it_is(backend):
    with running(backend) as executor:
        with pytest.raises(ConfigError, match=r"^as worded$"):
            executor.broadcast(call=methodcaller("raise_on", 1, ConfigError("as worded")))
        executor.submit(step=methodcaller("raise_on", 1, KeyError("lost")))
        with pytest.raises(EngineError, match=r"(?s)rank 1 .* failed.*in raise_on.*KeyError: 'lost'"):
            executor.collect()


def test_a_failure_to_build_is_raised_by_the_first_call(backend):
    with running(backend, build=attrgetter("absent")) as executor, pytest.raises(EngineError, match="'absent'"):
        executor.broadcast(call=PID)


def test_a_crash_is_reported_with_its_signal_and_stack(backend):
    with running(backend) as executor:
        executor.submit(step=methodcaller("crash_on", 1))
        with pytest.raises(EngineError, match=r"(?s)rank 1 .* killed by SIGSEGV.*in crash_on"):
            executor.collect()


def test_a_worker_killed_between_steps_fails_the_health_check(backend):
    with running(backend) as executor:
        pids = executor.broadcast(call=PID)
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(EngineError, match=rf"rank 1 \(pid {pids[1]} .* killed by SIGKILL"):
            wait_for(executor.check_health)
    assert is_gone(pids[0])


def test_hung_and_stopped_workers_time_out_with_their_stacks(backend):
    with running(backend, timeout_seconds=1) as executor:
        pids = executor.broadcast(call=PID)
        os.kill(pids[1], signal.SIGSTOP)
        executor.submit(step=methodcaller("hang_in_native_code_on", 0))
        executor.submit(step=methodcaller("echo", bytes(20_000_000)))
        with pytest.raises(EngineError, match=r"(?s)\(1 s\).*rank 0 .*hang_in_native_code_on.*rank 1 .*was stopped"):
            executor.collect()
    assert all(map(is_gone, pids))


def test_the_time_limit_is_named_even_if_a_rank_gives_up_on_its_stopped_peer_just_before_it():
    with running("mp", timeout_seconds=SETTLE_SECONDS / 2) as executor:
        os.kill(executor.broadcast(call=PID)[1], signal.SIGSTOP)
        executor.submit(step=methodcaller("raise_on", 0, TimeoutError("no word from rank 1")))
        with pytest.raises(EngineError, match=r"(?s)worker_timeout.*rank 1 .*was stopped"):
            executor.collect()


def test_an_interrupt_ends_the_wait_for_a_stopped_worker(backend):
    with ThreadPoolExecutor(1) as pool, running(backend, timeout_seconds=3600) as executor:
        pids = executor.broadcast(call=PID)
        os.kill(pids[1], signal.SIGSTOP)
        executor.submit(step=PID)
        collected = pool.submit(executor.collect)
        executor.interrupt()
        assert isinstance(collected.exception(60), EngineError)
    assert all(map(is_gone, pids))


def test_workers_outlive_the_thread_that_started_them(backend):
    def start(stack):
        executor = stack.enter_context(running(backend))
        return executor, executor.broadcast(call=PID)

    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as pool:
            executor, pids = pool.submit(start, stack).result()
        for _ in range(100):
            assert executor.broadcast(call=PID) == pids


def test_neither_a_stuck_nor_a_stopped_worker_outlives_a_killed_driver(backend):
    command = [sys.executable, "-m", "tests.distributed.stand_in", backend]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as driver:
        try:
            stuck, stopped = map(int, driver.stdout.readline().split())
            os.kill(stopped, signal.SIGSTOP)
        finally:
            driver.kill()
    wait_for(lambda: is_gone(stuck) and is_gone(stopped))
