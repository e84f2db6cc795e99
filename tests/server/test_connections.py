"""Clients that say nothing, say it slowly, or do not listen."""

import asyncio
import resource
import socket
import threading
import time
import urllib.request
from contextlib import ExitStack, suppress

import pytest
from core_engine.server import connections
from core_engine.server.settings import MAX_BODY_BYTES

from tests.server.serving import (
    MESSAGES,
    PATIENCE,
    TEXT,
    client_for,
    connect,
    error_of,
    metrics,
    post,
    raw_request,
    server_process,
    server_thread,
    wait_until,
    wait_until_idle,
)

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
LONG = {"prompt": "Hello", "max_tokens": 8000, "ignore_eos": True}
REQUEST = raw_request(TEXT, prompt="a" * 5000)


@pytest.fixture(scope="module")
def impatient(llm):
    with server_thread(llm, client_timeout=1) as client:
        yield client


def wait_for_the_end(connection):
    with suppress(ConnectionError):
        while connection.recv(2**16):
            pass


def test_a_client_that_stops_before_its_request_is_whole_is_dropped(impatient):
    with ExitStack() as stack:
        *fresh, used = [stack.enter_context(connect(impatient)) for _ in range(4)]
        used.sendall(HEALTH)
        assert used.recv(12) == b"HTTP/1.1 200"
        for connection, length in zip([*fresh, used], (0, 20, -10, 20), strict=True):
            connection.sendall(REQUEST[:length])
        for connection in (*fresh, used):
            wait_for_the_end(connection)
    wait_until(lambda: impatient.server.traffic.budget.used == 0)


@pytest.mark.parametrize(("key", "status", "cause"), [("right", 413, "larger than the limit"), ("wrong", 401, "key")])
def test_a_client_that_writes_everything_first_and_asks_to_close_still_reads_an_early_refusal(llm, key, status, cause):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    with server_thread(llm, api_keys=("right",)) as client, pytest.raises(urllib.error.HTTPError) as refusal:
        request = urllib.request.Request(str(client.base_url.join(TEXT)), b" " * (4 * MAX_BODY_BYTES), headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)
    assert refusal.value.status == status and cause in refusal.value.read().decode()


def test_a_refusal_at_the_end_of_a_body_closes_at_once(llm):
    with server_thread(llm, request_memory_bytes=1000, client_timeout=10 * PATIENCE) as client, connect(client) as sent:
        sent.sendall(raw_request(TEXT, "Connection: close\r\n", prompt="a" * 2000))
        assert sent.recv(12) == b"HTTP/1.1 400"
        wait_for_the_end(sent)


@pytest.mark.parametrize("sent", [1, 200], ids=["headers", "body"])
def test_a_byte_now_and_then_buys_no_time(impatient, sent):
    with connect(impatient) as connection, pytest.raises(ConnectionError):
        connection.sendall(REQUEST[:sent])
        for byte in REQUEST[sent : sent + 1000]:
            connection.sendall(bytes([byte]))
            time.sleep(0.1)


def test_an_idle_connection_is_kept_longer_and_then_closed(llm, monkeypatch):
    monkeypatch.setattr("core_engine.server.lifecycle.KEEP_ALIVE_SECONDS", 0.1)
    with server_thread(llm) as client, connect(client) as connection:
        connection.sendall(HEALTH)
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for_the_end(connection)


def test_the_time_limit_spares_a_client_that_waits_for_its_answer_or_between_requests(impatient):
    with connect(impatient) as waiting, connect(impatient) as idle:
        waiting.sendall(raw_request(TEXT, **LONG, n=64))
        idle.sendall(HEALTH)
        assert idle.recv(1000).startswith(b"HTTP/1.1 200")
        for _ in range(2):
            with connect(impatient) as silent:
                wait_for_the_end(silent)
        assert metrics(impatient)["vllm:num_requests_running"] == 1
        idle.sendall(HEALTH)
        assert idle.recv(1000).startswith(b"HTTP/1.1 200")
    wait_until_idle(impatient)


def test_a_client_that_stops_reading_is_dropped_and_its_memory_returns(impatient):
    traffic = impatient.server.traffic
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((impatient.base_url.host, impatient.base_url.port))
        echoed = {"input": "a", "max_output_tokens": 1, "store": False, "metadata": {"a": "b" * 15_000_000}}
        connection.sendall(raw_request("/v1/responses", **echoed))
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert traffic.budget.used > 15_000_000
        wait_until(lambda: traffic.budget.used == 0 and not traffic.answers)


def test_at_the_cap_silent_connections_give_way_and_running_requests_do_not(llm):
    with server_thread(llm, max_connections=8, client_timeout=3600) as client, ExitStack() as stack:
        running = stack.enter_context(connect(client))
        running.sendall(raw_request(TEXT, **LONG, n=64))
        wait_until(lambda: metrics(client)["vllm:num_requests_running"])
        silent = [stack.enter_context(connect(client)) for _ in range(40)]
        for connection in silent[::2]:
            connection.sendall(REQUEST[:-10])
        for connection in silent[:30]:
            wait_for_the_end(connection)
        with client_for(client.base_url) as newcomer:
            post(newcomer, TEXT, prompt="a", max_tokens=1)
            wait_until(lambda: metrics(newcomer)["vllm:num_requests_running"] == 1)
        assert len(client.server.server_state.connections) <= 9


def test_at_the_cap_a_request_that_has_come_but_is_not_yet_read_is_answered(llm, monkeypatch):
    monkeypatch.setattr(connections, "GRACE_SECONDS", 0)  # as if the event loop had paused after each accept
    may_accept, accept_from = threading.Event(), connections.Connections.accept_from

    async def late(self, listener):
        listener.listen()
        await asyncio.to_thread(may_accept.wait, PATIENCE)
        await accept_from(self, listener)

    monkeypatch.setattr(connections.Connections, "accept_from", late)
    with server_thread(llm, max_connections=4) as client, ExitStack() as stack:
        crowd = [stack.enter_context(connect(client)) for _ in range(20)]
        for connection in crowd:
            connection.sendall(HEALTH)
        may_accept.set()
        assert [connection.recv(12) for connection in crowd] == [b"HTTP/1.1 200"] * 20


def test_when_all_places_are_at_work_newcomers_get_429_and_probes_are_answered(llm):
    with server_thread(llm, max_connections=4) as client, ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(connect(client)).sendall(raw_request(TEXT, **LONG, n=16))
        wait_until(lambda: metrics(client)["vllm:num_requests_running"] == 3)
        assert "3 requests" in error_of(client.post(TEXT, json={"prompt": "a"}), 429)["message"]
        assert client.post(MESSAGES, json={}).json()["error"]["type"] == "rate_limit_error"
        assert client.get("/health").status_code == client.get("/ready").status_code == 200


def test_1100_silent_connections_do_not_take_down_a_server_with_1024_descriptors(tiny_folder, tmp_path):
    def with_few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, connections.BACKLOG), hard))
    flags = (tiny_folder, "--client-timeout", 3)
    with (
        server_process(tmp_path / "log", *flags, preexec_fn=with_few_descriptors) as (_, url),
        client_for(url) as client,
        ExitStack() as stack,
    ):
        silent = [stack.enter_context(connect(client)) for _ in range(1100)]
        post(client, TEXT, prompt="a", max_tokens=1)
        for connection in silent:
            wait_for_the_end(connection)
    assert "warning" not in (tmp_path / "log").read_text()
