"""What the driver and a worker say to each other: pickles on a stream socket, each behind its ticket and length."""

import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any, Literal

from core_engine.contracts.errors import EngineError

HEADER = struct.Struct("!QQ")
NO_REPLY = 0
"""The ticket of a request that is not answered. If it fails, that failure answers every later request."""

Verb = Literal["build", "call", "launch", "finish", "step"]


@dataclass(frozen=True)
class Failure:
    """The reply to a request that raised."""

    traceback: str
    deliberate: EngineError | None


def frame(ticket: int, message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(ticket, len(body)) + body


class Channel:
    """The driver's end. It never blocks: the worker may be hung, or be writing a large reply instead of reading."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.open = True
        self.replies: dict[int, Any] = {}
        self.last_answered = NO_REPLY
        self.unsent = bytearray()
        self._received = bytearray()

    def send(self, data: bytes = b"") -> None:
        """Queue `data` and write as much of the queue as the socket takes."""
        self.unsent += data
        try:
            del self.unsent[: self.connection.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # `receive` finds the end, after whatever the worker said last.

    def receive(self) -> None:
        """Read from a socket that is ready, and file each whole reply under its ticket."""
        try:
            data = self.connection.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.open = bool(data)
        self._received += data
        while len(self._received) >= HEADER.size:
            ticket, size = HEADER.unpack_from(self._received)
            if len(self._received) < (end := HEADER.size + size):
                break
            body = self._received[HEADER.size : end]
            del self._received[:end]
            self.replies[ticket] = pickle.loads(body)
            self.last_answered = ticket
