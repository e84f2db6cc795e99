"""Cases for executors. They run a probe in place of a model, so their processes start without torch."""

import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, get_args

import numpy as np
import psutil

from core_engine.contracts.errors import ConfigError, EngineError
from core_engine.contracts.executor import Executor, ExecutorSpec, WorkerSpec
from core_engine.contracts.step import Step
from core_engine.contracts.worker import DeviceSpec, Placement
from core_engine.testing.cases import Case, Skipped, skip_for
from core_engine.testing.executor.probe import REFUSAL, Fault, Moment, Orders, Probe, Sighting, commit_fault, wait_until
from core_engine.testing.subject import Subject
from core_engine.trials.failures import Failed, require

CASE_SECONDS = 180.0
HANG_SECONDS = 1.0


def cases(subject: Subject) -> Iterator[Case]:
    device_type = subject.find_worker()[0].devices[0]
    for ranks, label in (1, "one rank"), (2, "two ranks"):
        trial = Trial(subject, ExecutorSpec(device_type=device_type, world_size=ranks))
        runs: dict[str, Callable[[], None]] = {
            "start, broadcast and close": trial.lives,
            "steps come back in order, with two in flight": trial.steps,
        }
        if ranks > 1:
            runs["every call reaches the ranks at once"] = trial.in_lockstep
        for moment in get_args(Moment):
            runs[f"an EngineError in {moment} is raised as it is"] = partial(trial.refuses, moment)
            runs[f"a crash in {moment} becomes an EngineError"] = partial(trial.crashes, moment)
        runs["a worker that dies in a step is reported"] = trial.dies_in_a_step
        runs["a worker that dies while idle fails check_health"] = trial.dies_while_idle
        runs["a worker that hangs is reported"] = replace(
            trial, spec=replace(trial.spec, timeout_seconds=HANG_SECONDS)
        ).hangs
        for name, run in runs.items():
            yield Case(f"{name} [{label}]", partial(_on_another_thread, run))
    replicas = Trial(subject, ExecutorSpec(device_type=device_type, num_replicas=2))
    yield Case("two replicas side by side", partial(_on_another_thread, replicas.side_by_side))


@dataclass(frozen=True)
class Started:
    executor: Executor
    worker: WorkerSpec
    folder: Path

    def sightings(self) -> list[Sighting]:
        return self.executor.broadcast(call=Probe.sight)

    def step(self) -> None:
        self.executor.submit(step=_step(1))
        self.executor.collect()


@dataclass(frozen=True)
class Trial:
    subject: Subject
    spec: ExecutorSpec

    def lives(self) -> None:
        with self._started() as started:
            seen = _on_another_thread(started.sightings)
            placements = [sighting.spec.device.placement for sighting in seen]
            ranks = [placement.rank for placement in placements]
            require(ranks == list(range(self.spec.world_size)), f"broadcast answered for the ranks {ranks}")
            for sighting in seen:
                require(sighting.spec.at(Placement()) == started.worker, "only the WorkerSpec's placement may change")
            meeting = {placement.rendezvous for placement in placements}
            require(len(seen) == 1 or (len(meeting) == 1 and all(meeting)), f"ranks need one rendezvous, not {meeting}")
            started.executor.check_health()
            started.executor.close()
            for rank, sighting in enumerate(seen):
                if sighting.host == socket.gethostname():
                    require((started.folder / f"closed-{rank}").exists(), f"close() left rank {rank}'s runner open")
            _require_ended(seen)

    def steps(self) -> None:
        """Some are larger than a pipe's buffer, which stalls an executor that writes while its worker does."""
        steps = [_step(first, tokens) for first, tokens in enumerate((1, 5, 300_000, 300_000, 2, 1))]
        with self._started() as started:
            executor, results = started.executor, []
            executor.submit(step=steps[0])
            for step in steps[1:]:
                executor.submit(step=step)
                results.append(executor.collect())
            results.append(executor.collect())
            order, expected = [result.token_ids[0] for result in results], list(range(len(steps)))
            require(order == expected, f"steps {expected} came back as {order}; `collect` returns the oldest")
            whole = all(list(r.token_ids) == step.token_ids.tolist() for r, step in zip(results, steps, strict=True))
            require(whole, "a step or its result was changed on the way")
            for rank, sighting in enumerate(started.sightings()):
                require(list(sighting.launched) == expected, f"rank {rank} launched the steps {sighting.launched}")

    def in_lockstep(self) -> None:
        with self._started() as started:
            if {sighting.host for sighting in started.sightings()} != {socket.gethostname()}:
                raise Skipped("its workers are on other hosts")
        with self._started(lockstep=True) as started:
            started.executor.broadcast(call=Probe.answer)
            started.step()

    def refuses(self, moment: Moment) -> None:
        error = self._provoke("refuse", moment)
        require(type(error) is ConfigError and REFUSAL in str(error), f"a ConfigError came back as {error!r}")

    def crashes(self, moment: Moment) -> None:
        error = self._provoke("crash", moment)
        require(isinstance(error, EngineError), f"{error!r} must become an EngineError with the worker's traceback")
        told = "ZeroDivisionError" in str(error) and commit_fault.__name__ in str(error)
        require(told, f"the EngineError's message lacks the worker's traceback: {error}")

    def dies_in_a_step(self) -> None:
        with self._started(fault="die", moment="launch") as started:
            seen = _in_other_processes(started)
            _require_engine_error(started.step, "a step whose worker died")
        _require_ended(seen)

    def dies_while_idle(self) -> None:
        with self._started() as started:
            _in_other_processes(started)
            started.executor.broadcast(call=Probe.die_soon)
            _require_engine_error(partial(wait_until, started.executor.check_health), "check_health after a death")

    def hangs(self) -> None:
        with self._started(fault="hang", moment="finish") as started:
            seen = started.sightings() if started.executor.asynchronous() else _in_other_processes(started)
            _require_engine_error(started.step, f"a step that outlasts timeout_seconds={self.spec.timeout_seconds}")
            if seen[-1].pid == os.getpid():
                (started.folder / "wake").touch()  # Nothing else can end a thread.
        _require_ended(seen)

    def side_by_side(self) -> None:
        with self._started() as first, replace(self, spec=replace(self.spec, replica=1))._started() as second:
            first.executor.submit(step=_step(7))
            second.executor.submit(step=_step(8))
            results = [list(replica.executor.collect().token_ids) for replica in (first, second)]
            require(results == [[7], [8]], f"the replicas' steps [7] and [8] came back as {results}")
            first.executor.close()
            second.step()

    def _provoke(self, fault: Fault, moment: Moment) -> Exception:
        try:
            with self._started(fault=fault, moment=moment) as started:
                started.executor.broadcast(call=Probe.answer)
                started.step()
                started.sightings()  # A rank that does not answer steps may report its failure only now.
        except Skipped:
            raise
        except Exception as error:
            return error
        raise Failed(f"an exception in {moment} on the last rank was lost")

    @contextmanager
    def _started(self, **orders: Any) -> Iterator[Started]:
        subject, spec = self.subject, self.spec
        skip_for([f"{feature} is not claimed" for feature in sorted(spec.features - subject.descriptor.features)])
        skip_for(subject.implementation.unsupported(spec=spec))
        with TemporaryDirectory() as folder, closing(subject.implementation(spec=spec)) as executor:
            device = DeviceSpec(dtype="float32", world_size=spec.world_size)
            worker = WorkerSpec(device=device, setup=Orders(folder=Path(folder), **orders))
            executor.start(worker=worker, build=Probe)
            yield Started(executor, worker, Path(folder))


def _step(first: int, tokens: int = 1) -> Step:
    return Step(
        token_ids=np.arange(first, first + tokens, dtype=np.int32),
        positions=np.arange(tokens, dtype=np.int32),
        query_starts=np.array([0, tokens], np.int32),
        sequence_lengths=np.array([tokens], np.int32),
        block_tables=(np.ones((1, 1), np.int32),),
    )


def _in_other_processes(started: Started) -> list[Sighting]:
    seen = started.sightings()
    if seen[-1].pid == os.getpid():
        raise Skipped("its worker lives in the caller's process")
    return seen


def _require_engine_error(action: Callable[[], object], what: str) -> None:
    with suppress(EngineError):
        action()
        raise Failed(f"{what} raised no EngineError")


def _require_ended(seen: list[Sighting]) -> None:
    for sighting in seen:
        if sighting.host == socket.gethostname() and sighting.pid != os.getpid():
            require(wait_until(partial(_has_ended, sighting.pid)), f"process {sighting.pid} outlived close()")


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _on_another_thread(action: Callable[[], Any]) -> Any:
    """A daemon, so that an executor that never returns fails its case and does not hold up the exit."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    require(wait([outcome], CASE_SECONDS).done, f"it did not return within {CASE_SECONDS:.0f} s")
    return outcome.result()
