"""A server of the benchmark's own on the loopback address, and a client that costs next to nothing."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

HOST = "127.0.0.1"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
_PIECE_BYTES = 2**18


class Served(NamedTuple):
    process: psutil.Process
    port: int

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


@contextmanager
def serving(arguments: Sequence[str]) -> Iterator[Served]:
    with tempfile.NamedTemporaryFile() as log:
        command = [str(Path(sys.executable).with_name("core-engine")), "serve", *arguments]
        with subprocess.Popen([*command, "--host", HOST, "--port", "0"], stderr=log) as server:
            try:
                while not (found := re.search(r"serving .* at http://\S+:(\d+)", Path(log.name).read_text())):
                    if server.poll() is not None:
                        sys.exit(Path(log.name).read_text())
                    time.sleep(0.2)
                yield Served(psutil.Process(server.pid), int(found[1]))
            finally:
                if server.poll() is not None:
                    print(Path(log.name).read_text()[-4000:], file=sys.stderr)
                server.terminate()


def written(path: str, body: dict[str, Any] | str) -> bytes:
    content = (body if isinstance(body, str) else json.dumps(body, separators=(",", ":"))).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n".encode() + content


async def send(port: int, request: bytes, *, pause: float = 0) -> int:
    """Reads the whole answer, with a pause after each KiB if one is given, and returns its status."""
    reader, writer = await asyncio.open_connection(HOST, port)

    async def write() -> None:
        for start in range(0, len(request), _PIECE_BYTES):
            writer.write(request[start : start + _PIECE_BYTES])
            await writer.drain()
            await asyncio.sleep(0)

    writing = asyncio.create_task(write())
    try:
        status = int((await reader.readexactly(12))[9:])
        while status == 200 and await reader.read(2**10 if pause else _PIECE_BYTES):
            await asyncio.sleep(pause)
        return status
    finally:
        writing.cancel()
        writer.transport.abort()
        await asyncio.gather(writing, return_exceptions=True)


async def watch_health(port: int, note: Callable[[float], object]) -> None:
    """Notes how long each poll took, on a new connection, or infinity if it failed."""
    while True:
        started = time.monotonic()
        status = await send(port, HEALTH)
        note(time.monotonic() - started if status == 200 else float("inf"))
        await asyncio.sleep(0.05)


async def watch_health_apart(port: int, note: Callable[[float], object]) -> None:
    """From a process of its own, so that the pauses of a busy client are not taken for the server's."""
    poller = await asyncio.create_subprocess_exec(sys.executable, "-u", __file__, str(port), stdout=subprocess.PIPE)
    assert poller.stdout
    try:
        async for line in poller.stdout:
            note(float(line))
        note(float("inf"))  # a poll could not connect
    finally:
        with suppress(ProcessLookupError):
            poller.kill()
        await poller.wait()


if __name__ == "__main__":
    asyncio.run(watch_health(int(sys.argv[1]), print))
