"""The parts that need no Ray running."""

import socket
from contextlib import closing

import pytest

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
