"""The actor that holds one rank's resources, and the direct connection to that rank's worker."""

import hmac
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

from core_engine.plugin import EngineError, WorkerProcess

CONNECT_SECONDS = 60.0
PASSWORD_SECONDS = 2.0
PASSWORD_BYTES = 32


@dataclass(frozen=True, kw_only=True)
class Invitation:
    """Sent to the driver through Ray, and good for one connection. Both ends unpickle, so both prove themselves."""

    host: str
    port: int
    driver_password: bytes = field(repr=False, default_factory=lambda: secrets.token_bytes(PASSWORD_BYTES))
    worker_password: bytes = field(repr=False, default_factory=lambda: secrets.token_bytes(PASSWORD_BYTES))


class Supervisor:
    """The worker is its child, so that it can still report on, and kill, one that has crashed or hung."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()

    def call(self, function: Callable[[], object]) -> object:
        return function()

    def invite(self, host: str) -> Invitation:
        self._listener = self._cleanup.enter_context(_listen(host))
        self._invitation = Invitation(host=host, port=self._listener.getsockname()[1])
        return self._invitation

    def launch(self, threads: int | None) -> str:
        """Hand the driver's connection to a new worker, and say where that is."""
        self._process = WorkerProcess(connection=self._admit_driver(), threads=threads)
        self._cleanup.callback(self._process.kill)
        return f"pid {self._process.pid} on {socket.gethostname()}, {self._invitation.host}"

    def rendezvous(self, one_node: bool) -> str:
        if one_node:
            folder = self._cleanup.enter_context(TemporaryDirectory(prefix="core-engine-"))
            return f"file://{os.path.join(folder, 'rendezvous')}"
        host = self._invitation.host
        with _listen(host) as probe:
            return f"tcp://{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"

    def report(self) -> str:
        return self._process.report()

    def close(self) -> None:
        self._cleanup.close()

    def _admit_driver(self) -> socket.socket:
        deadline = time.monotonic() + CONNECT_SECONDS
        with self._listener:
            while (remaining := deadline - time.monotonic()) > 0:
                self._listener.settimeout(remaining)
                connection, _ = self._listener.accept()
                if gives_password(connection, self._invitation.driver_password):
                    _tune(connection)
                    connection.sendall(self._invitation.worker_password)
                    return connection
                connection.close()
        raise TimeoutError("the driver did not connect")


def dial(invitation: Invitation) -> socket.socket:
    """The driver's end. The worker's password follows once `launch` has been called."""
    try:
        connection = socket.create_connection((invitation.host, invitation.port), timeout=CONNECT_SECONDS)
    except OSError as error:
        raise EngineError(
            f"cannot connect to the Ray worker at {invitation.host}:{invitation.port}: {error}\n"
            "  fix: run the driver on a node of the cluster, and allow TCP between its nodes on all ports"
        ) from error
    _tune(connection)
    connection.sendall(invitation.driver_password)
    return connection


def gives_password(connection: socket.socket, password: bytes) -> bool:
    connection.settimeout(PASSWORD_SECONDS)
    with suppress(OSError):
        return hmac.compare_digest(connection.recv(len(password), socket.MSG_WAITALL), password)
    return False


def _listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that loses power closes nothing. These notice within a minute, also while weights load or no step runs.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5)
