"""What one replica asks of the cluster, and the placement group that holds it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from core_engine.plugin import ConfigError, EngineError, ExecutorSpec, LibraryCall

from engine_ray import session

list_nodes = LibraryCall("ray:nodes")
free_by_node = LibraryCall("ray._private.state:available_resources_per_node")
placement_group = LibraryCall("ray.util.placement_group:placement_group", keywords=("bundles", "strategy"))
wait_until_placed = LibraryCall("ray.util.placement_group:PlacementGroup.wait", ("timeout_seconds",), positional=1)
remove_placement_group = LibraryCall("ray.util.placement_group:remove_placement_group", positional=1)

WAIT_VARIABLE = "CORE_ENGINE_RAY_WAIT"
DEFAULT_WAIT_SECONDS = "30"


@dataclass(frozen=True, kw_only=True)
class Demand:
    """Of each worker."""

    resource: str
    amount: int
    threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    address: str
    resources: Mapping[str, float]


def device_resource(device_type: str) -> str:
    """Ray's name for a torch device type."""
    return "GPU" if device_type in ("cuda", "xpu") else device_type.upper()


def nodes() -> dict[str, Node]:
    """The living ones, by their ids."""
    return {
        n["NodeID"]: Node(name=n["NodeManagerHostname"], address=n["NodeManagerAddress"], resources=n["Resources"])
        for n in list_nodes()
        if n["Alive"]
    }


def demand_of(spec: ExecutorSpec) -> Demand:
    if spec.device_type != "cpu":
        return Demand(resource=device_resource(spec.device_type), amount=1)
    cpus = [int(node.resources.get("CPU", 0)) for node in nodes().values()]
    workers = spec.world_size * spec.num_replicas
    if session.is_private():
        return Demand(resource=session.private_slot(), amount=1, threads=threads_each(cpus, workers))
    still_to_place = workers - spec.replica * spec.world_size
    threads = min(threads_each(cpus, workers), threads_each(list(map(int, _free("CPU"))), still_to_place))
    return Demand(resource="CPU", amount=threads, threads=threads)


def threads_each(cpus_by_node: Sequence[int], workers: int) -> int:
    """The largest equal share with which every worker fits on some node, up to OMP_NUM_THREADS, and at least one."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    shares = range(1, 1 + (int(limit) if limit.isdecimal() else max(cpus_by_node, default=1)))
    return max((share for share in shares if sum(cpus // share for cpus in cpus_by_node) >= workers), default=1)


def reserve(spec: ExecutorSpec, demand: Demand, cleanup: ExitStack) -> Any:
    """A placement group with a bundle for each rank, on as few nodes as possible. It may not be placed yet."""
    group = placement_group(bundles=[{demand.resource: demand.amount}] * spec.world_size, strategy="PACK")
    cleanup.callback(_remove, group)
    return group


def await_placement(group: Any, spec: ExecutorSpec, demand: Demand) -> None:
    seconds = os.environ.get(WAIT_VARIABLE, DEFAULT_WAIT_SECONDS)
    if not seconds.isdecimal():
        raise ConfigError(f"{WAIT_VARIABLE} must be a whole number of seconds, not {seconds!r}")
    if wait_until_placed(group, timeout_seconds=max(1, int(seconds))):
        return
    resource = demand.resource
    totals = [node.resources.get(resource, 0) for node in nodes().values()]
    free = sum(_free(resource))
    replica = f" of replica {spec.replica}" if spec.num_replicas > 1 else ""
    raise EngineError(
        f"after {seconds} s the Ray cluster still lacks {resource}: the {spec.world_size} worker(s){replica} need "
        f"{demand.amount} each, and its {len(totals)} node(s) have {sum(totals):g} in all, {free:g} of them free\n"
        "  fix: add nodes, free what other jobs hold, or lower tensor_parallel_size or data_parallel_size\n"
        f"  or:  set {WAIT_VARIABLE} to more seconds, to give an autoscaler time"
    )


def _free(resource: str) -> list[float]:
    """Node by node, since a worker's share cannot span two."""
    return [resources.get(resource, 0) for resources in free_by_node().values()]


def _remove(group: Any) -> None:
    with session.LOCK:
        if session.is_initialized():
            remove_placement_group(group)
