"""Choosing backends where the workers will live: a driver may lack the device that its executor can reach."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from core_engine.config.args import EngineArgs
from core_engine.config.model import ModelDescription
from core_engine.contracts.errors import EngineError
from core_engine.contracts.executor import ExecutorSpec
from core_engine.contracts.features import REMOTE_DEVICES
from core_engine.contracts.worker import DeviceSpec
from core_engine.registry.registry import Registry, discover
from core_engine.registry.report import status_of
from core_engine.registry.selection import Choices, Failures, choose_backends, objections


@dataclass(frozen=True, kw_only=True)
class Placed:
    choices: Choices
    versions: Mapping[str, str]
    """What every worker must have installed."""


def choose_for_workers(registry: Registry, args: EngineArgs, model: ModelDescription, failed: Failures) -> Placed:
    """As `choose_backends`, on another host if the best device is there."""
    advice: tuple[str, ...] = ()
    executor: Any = _reaching_other_hosts(registry, args.distributed_executor_backend)
    for device_type in _lacking_here(registry, args, model) if executor else ():
        spec = ExecutorSpec(
            device_type=device_type, world_size=args.tensor_parallel_size, num_replicas=args.data_parallel_size
        )
        call = partial(_choose_there, replace(args, logits_processors=None), model, dict(failed))
        there = executor.call_beside_device(spec=spec, call=call, required=args.device != "auto")
        if isinstance(there, EngineError):
            raise there
        if there is not None and there.choices.executor.device_type == device_type:
            # The driver needs none of the device's libraries, but what it runs itself must match.
            ours = registry.versions({kind: there.choices.names[kind] for kind in ("architecture", "executor")})
            return Placed(choices=there.choices, versions={**there.versions, **ours})
        advice += there.choices.advice if there else ()
    choices = choose_backends(registry, args, model, failed)
    return Placed(
        choices=replace(choices, advice=advice + choices.advice),
        versions=registry.versions(choices.names, choices.kernels),
    )


def _reaching_other_hosts(registry: Registry, name: str | None) -> type | None:
    """One that cannot be used is left for selection to refuse, along with all else that is wrong."""
    for plugin in registry.of_kind("executor"):
        if plugin.name == name and REMOTE_DEVICES in plugin.descriptor.features:
            return registry.checker.load(plugin)[0]
    return None


def _lacking_here(registry: Registry, args: EngineArgs, model: ModelDescription) -> list[str]:
    """The device types that would be preferred to the best one that this process can use."""
    lacking = []
    for worker in registry.of_kind("worker"):
        if args.device == worker.name or (args.device == "auto" and worker.descriptor.priority >= 0):
            cls = registry.checker.load(worker)[0]
            if cls is not None and not objections(worker, cls, [DeviceSpec(dtype=model.dtype)]):
                break
            # A worker that breaks its contract does so on every host.
            if status_of(registry.checker.read(worker).own) != "incompatible":
                lacking.append(worker.descriptor.devices[0])
    return lacking


def _choose_there(args: EngineArgs, model: ModelDescription, failed: Failures) -> Placed | EngineError:
    registry, place = discover(args.plugin_options), f"on host {socket.gethostname()}"
    try:
        choices = choose_backends(registry, args, model, failed)
        advice = tuple(f"{place}: {advice}" for advice in choices.advice)
        return Placed(
            choices=replace(choices, advice=advice), versions=registry.versions(choices.names, choices.kernels)
        )
    except EngineError as error:
        return type(error)(f"{place}: {error}")
