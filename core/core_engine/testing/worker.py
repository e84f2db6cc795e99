"""Cases for workers."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.executor import ExecutorSpec, WorkerSpec
from core_engine.contracts.features import TENSOR_PARALLEL
from core_engine.contracts.worker import DeviceSpec
from core_engine.testing import kernels
from core_engine.testing.cases import Case, Skipped, Unavailable, skip_for
from core_engine.testing.subject import DTYPES, Subject
from core_engine.trials.failures import require
from core_engine.trials.worker import collective_faults, computes

RANKS = 2


def cases(subject: Subject) -> Iterator[Case]:
    refusals = [subject.implementation.unsupported(spec=DeviceSpec(dtype=dtype)) for dtype in subject.dtypes]
    if all(refusals):
        raise Unavailable("; ".join(refusals[0]))
    for dtype in subject.dtypes:
        yield Case(f"computing on the device [{dtype}]", partial(_computes, subject, dtype))
    dtype = subject.dtypes[refusals.index([])]
    yield Case("the cache budget follows memory_utilization", partial(_budgets, subject, dtype))
    yield Case("a recording is replayed on new values", partial(_replays, subject, dtype))
    yield Case(f"collectives over {RANKS} ranks", partial(_communicates, subject, dtype))


def _computes(subject: Subject, dtype: str) -> None:
    skip_for(subject.implementation.unsupported(spec=DeviceSpec(dtype=dtype)))
    if (usable := subject.implementation.usable_dtype(spec=DeviceSpec(dtype=dtype))) != dtype:
        require(usable in DTYPES, f"usable_dtype() is {usable!r}, not in {DTYPES}")
        raise Skipped(f"the device takes {usable} in its place")
    with subject.open(subject.implementation, dtype) as device:
        named = subject.descriptor.devices
        require(
            (torch.device(device.name).type,) == named, f"device() is {device.name!r}; the descriptor names {named}"
        )
        require(
            device.activation_dtype in DTYPES, f"activation_dtype() is {device.activation_dtype!r}, not in {DTYPES}"
        )
        computes(device)


def _budgets(subject: Subject, dtype: str) -> None:
    def budget(share: float) -> Any:
        with closing(subject.implementation(spec=DeviceSpec(dtype=dtype, memory_utilization=share))) as worker:
            return worker.cache_budget(worst_case=lambda: None)

    most = budget(0.9)
    require(isinstance(most, int) and most > 0, f"cache_budget() is {most!r}, not a positive int")
    with suppress(ConfigError):
        least = budget(1e-5)
        require(least < most / 2, f"cache_budget() is {most} at a memory_utilization of 0.9, and still {least} at 1e-5")


def _replays(subject: Subject, dtype: str) -> None:
    """With kernels that claim the worker's feature, since only their operations are promised to be recorded."""
    if (plan := subject.implementation.capture_plan()) is None:
        raise Skipped("it runs every step eagerly")
    sizes = list(plan.sizes)
    require(
        sizes and sizes == sorted(set(sizes)) and sizes[0] > 0, f"Capture.sizes must ascend from 1 or more: {sizes}"
    )
    recordable = next(subject.installed("kernels", lambda descriptor: plan.feature in descriptor.features), None)
    if recordable is None:
        raise Skipped(f"no installed kernels claim {plan.feature}")
    helper = replace(subject, descriptor=recordable[0], implementation=recordable[1])
    with subject.open(subject.implementation, dtype) as device:
        next(kernels.cases_on(helper, device)).run()


def _communicates(subject: Subject, dtype: str) -> None:
    if not subject.claims(TENSOR_PARALLEL):
        raise Skipped(f"{TENSOR_PARALLEL} is not claimed")
    device = DeviceSpec(dtype=dtype, world_size=RANKS, timeout_seconds=60.0)
    skip_for(subject.implementation.unsupported(spec=device))
    spec = ExecutorSpec(device_type=subject.descriptor.devices[0], world_size=RANKS)
    executors = subject.installed("executor", lambda descriptor: TENSOR_PARALLEL in descriptor.features)
    launcher = next((executor for _, executor in executors if not executor.unsupported(spec=spec)), None)
    if launcher is None:
        raise Skipped("no installed executor can start two ranks here")
    with closing(launcher(spec=spec)) as executor:
        try:
            executor.start(worker=WorkerSpec(device=device, setup=subject.implementation), build=_build_worker)
            faults = [fault for of_rank in executor.broadcast(call=collective_faults) for fault in of_rank]
        except ConfigError as refusal:  # such as having one card
            raise Skipped(str(refusal)) from refusal
    require(not faults, "\n".join(faults[:RANKS]))


def _build_worker(spec: WorkerSpec) -> Any:
    return spec.setup(spec=spec.device)
