"""Ray places the workers and watches them. Steps bypass it, since a Ray call costs milliseconds."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from core_engine.plugin import EngineError, ExecutorSpec, LibraryCall, Placement, RemoteExecutor, RemoteWorker
from ray.exceptions import RayError

from engine_ray import reservation, session
from engine_ray.actor import Supervisor, dial, gives_password
from engine_ray.in_task import executor_in_task

remote = LibraryCall("ray:remote", positional=1)
get = LibraryCall("ray:get", keywords=("timeout",), positional=1)
in_bundle = LibraryCall(
    "ray.util.scheduling_strategies:PlacementGroupSchedulingStrategy",
    keywords=("placement_group", "placement_group_bundle_index"),
)
describe_group = LibraryCall("ray.util.placement_group:placement_group_table", positional=1)

T = TypeVar("T")

ACTOR_START_SECONDS = 600.0
"""It covers installing a job's runtime environment."""
ACTOR_CALL_SECONDS = 5.0


class RayExecutor(RemoteExecutor):
    def __new__(cls, *, spec: ExecutorSpec) -> Any:
        return executor_in_task(spec) or super().__new__(cls)

    @classmethod
    def call_beside_device(cls, *, spec: ExecutorSpec, call: Callable[[], T], required: bool) -> T | None:
        if executor_in_task(spec) is not None or not (session.is_initialized() or session.cluster_address()):
            return None  # the workers will live on this host
        one = replace(spec, world_size=1, num_replicas=1)
        with ExitStack() as cleanup:
            with session.LOCK:
                session.connect()
                demand = reservation.demand_of(spec)
                if not required and not any(demand.resource in node.resources for node in reservation.nodes().values()):
                    return None
                group = reservation.reserve(one, demand, cleanup)
            reservation.await_placement(group, one, demand)
            node = reservation.nodes()[describe_group(group)["bundles_to_node_id"][0]]
            actor = _start_actor(group, 0, demand)  # it ends with the group, and so lets go of the device
            answer: T = _started(actor.call.remote(call), node)
            return answer

    def launch(self, *, cleanup: ExitStack) -> list[RemoteWorker]:
        spec = self.spec
        cleanup.callback(session.release)
        with session.LOCK:
            session.connect()
            demand = reservation.demand_of(spec)
            group = reservation.reserve(spec, demand, cleanup)
        reservation.await_placement(group, spec, demand)

        node_ids = describe_group(group)["bundles_to_node_id"]
        nodes = [reservation.nodes()[node_ids[rank]] for rank in range(spec.world_size)]
        actors = [_start_actor(group, rank, demand) for rank in range(spec.world_size)]
        cleanup.callback(_close_actors, actors)

        workers, rendezvous = [], None
        for rank, (actor, node) in enumerate(zip(actors, nodes, strict=True)):
            invitation = _started(actor.invite.remote(node.address), node)
            connection = cleanup.enter_context(dial(invitation))
            location = _started(actor.launch.remote(demand.threads), node)
            if not gives_password(connection, invitation.worker_password):
                raise EngineError(f"what answers at {invitation.host}:{invitation.port} is not the Ray worker")
            if rank == 0 and spec.world_size > 1:
                rendezvous = _started(actor.rendezvous.remote(len(set(node_ids.values())) == 1), node)
            # Later replicas are not placed yet, so count as many workers as the node has room for.
            room = int(node.resources[demand.resource] // demand.amount)
            placement = Placement(
                rank=rank,
                threads=demand.threads,
                workers_on_host=min(room, spec.world_size * spec.num_replicas),
                rendezvous=rendezvous,
            )
            report = partial(_report, actor)
            workers.append(RemoteWorker(connection=connection, placement=placement, location=location, report=report))
        return workers


def _start_actor(group: Any, rank: int, demand: reservation.Demand) -> Any:
    resources = {demand.resource: demand.amount}
    options = {
        "num_cpus": resources.pop("CPU", 0),
        "num_gpus": resources.pop("GPU", 0),
        "resources": resources,
        "scheduling_strategy": in_bundle(placement_group=group, placement_group_bundle_index=rank),
    }
    return remote(Supervisor).options(**options).remote()


def _started(answer: Any, node: reservation.Node) -> Any:
    try:
        return get(answer, timeout=ACTOR_START_SECONDS)
    except RayError as error:
        raise EngineError(
            f"Ray could not start a worker on {node.name} ({node.address}): {error}\n"
            "  fix: install the same core-engine and engine-ray on every node"
        ) from error


def _report(actor: Any) -> str:
    with session.LOCK:
        if not session.is_initialized():
            return "ended when this process called ray.shutdown()"
        try:
            return str(get(actor.report.remote(), timeout=ACTOR_CALL_SECONDS))
        except RayError as error:
            return f"is lost together with its Ray actor\n{error}"


def _close_actors(actors: list[Any]) -> None:
    """Waits for the workers to be gone. Removing the placement group then kills the actors, answering or not."""
    with session.LOCK, suppress(RayError):
        if session.is_initialized():
            get([actor.close.remote() for actor in actors], timeout=ACTOR_CALL_SECONDS)
