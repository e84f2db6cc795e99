"""The parts that need no Ray running."""

import socket
from contextlib import closing

import pytest
from core_engine.plugin import ExecutorSpec

actor = pytest.importorskip("engine_ray.actor")
reservation = pytest.importorskip("engine_ray.reservation")


def test_only_the_holder_of_the_invitation_reaches_the_worker_and_then_the_port_closes():
    with closing(actor.Supervisor()) as supervisor:
        invitation = supervisor.invite("127.0.0.1")
        listener = supervisor._listener
        with socket.create_connection((invitation.host, invitation.port)) as stranger:
            stranger.sendall(bytes(actor.PASSWORD_BYTES))
            with actor.dial(invitation) as driver:
                supervisor.launch(threads=1)
                assert stranger.recv(1) == b""
                assert actor.gives_password(driver, invitation.worker_password)
                assert listener.fileno() == -1


@pytest.mark.parametrize(
    ("cpus", "workers", "limit", "threads"),
    [
        ([16], 2, "", 8),
        ([16, 16], 2, "", 16),
        ([16, 4], 2, "", 8),
        ([0, 8], 3, "", 2),
        ([2], 4, "", 1),
        ([16], 2, "3", 3),
    ],
)
def test_cpu_workers_get_the_largest_equal_share_that_fits(monkeypatch, cpus, workers, limit, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert reservation.threads_each(cpus, workers) == threads


@pytest.mark.parametrize(
    ("free", "replica", "threads"), [([16, 16], 0, 16), ([0, 16], 1, 16), ([12, 4], 0, 6), ([8, 8], 1, 8), ([], 0, 1)]
)
def test_a_share_fits_what_other_jobs_leave_free_on_one_node(monkeypatch, free, replica, threads):
    """Tables stand in for a cluster of two nodes with 16 CPUs each."""
    node = reservation.Node(name="node", address="", resources={"CPU": 16})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(reservation.session, "is_private", lambda: False)
    monkeypatch.setattr(reservation, "nodes", lambda: {0: node, 1: node})
    monkeypatch.setattr(reservation, "free_by_node", lambda: {id: {"CPU": cpus} for id, cpus in enumerate(free)})
    assert reservation.demand_of(ExecutorSpec(device_type="cpu", replica=replica, num_replicas=2)).amount == threads
