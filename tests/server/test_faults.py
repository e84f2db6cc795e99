"""Shutdowns, crashes, and a log that cannot be written."""

import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from core_engine import AsyncLLM, EngineError, logs
from core_engine.engine.engine import Engine
from core_engine.runner.host import WorkerHost
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.faults import fail_step
from tests.server.serving import (
    CHAT,
    INPUT,
    MESSAGES,
    PATIENCE,
    RESPONSES,
    TEXT,
    client_for,
    error_of,
    events,
    metrics,
    post,
    server_process,
    server_thread,
    stream,
    streamed_texts,
    wait_until,
    wait_until_idle,
)

ENDLESS = {"ignore_eos": True, "best_of": 16}
LONG = {
    TEXT: INPUT[TEXT] | ENDLESS | {"max_tokens": 8000},
    CHAT: INPUT[CHAT] | ENDLESS,
    RESPONSES: {"input": "Hello"} | ENDLESS,
    MESSAGES: INPUT[CHAT] | ENDLESS | {"max_tokens": 8000},
}


def test_while_it_drains_a_server_is_alive_but_not_ready_and_refuses_new_requests_in_their_shape(llm):
    with server_thread(llm) as client, client.stream("POST", TEXT, json=LONG[TEXT] | {"stream": True}):
        client.server.should_exit = True
        wait_until(lambda: client.get("/ready").status_code == 503)
        assert client.get("/health").status_code == 200
        for path in (TEXT, CHAT, RESPONSES, "/tokenize", "/v1/embeddings", "/v1/load_lora_adapter"):
            assert error_of(client.post(path, json={}), 503)["code"] == "shutting_down"
        refused = client.post(MESSAGES, json={})
        assert (refused.status_code, refused.json()["error"]["type"]) == (503, "api_error")
        assert metrics(client)["vllm:num_requests_running"] == 1


def test_requests_that_outlast_the_shutdown_get_an_error_in_their_shape(llm):
    with ThreadPoolExecutor(8) as pool, server_thread(llm, shutdown_timeout=0) as client:
        wait_until_idle(client)
        whole = {path: pool.submit(client.post, path, json=body) for path, body in LONG.items()}
        requests = {path: client.build_request("POST", path, json=LONG[path] | {"stream": True}) for path in LONG}
        streams = {path: client.send(request, stream=True) for path, request in requests.items()}
        wait_until(lambda: metrics(client)["vllm:num_requests_running"] == 8)
        client.server.should_exit = True
        for path in LONG:
            response = whole[path].result()
            data = [line[6:] for line in streams[path].iter_lines() if line.startswith("data: {")]
            assert response.status_code == 503
            for body in (response.json(), json.loads(data[-1])):
                assert "shutting down" in body["error"]["message"]
                assert body["error"]["type"] == ("api_error" if path == MESSAGES else "server_error")


def test_a_stream_does_not_see_a_crash_but_the_metrics_and_the_log_do(tiny_folder, monkeypatch, caplog):
    body = INPUT[TEXT] | {"max_tokens": 20, "seed": 0, "ignore_eos": True}
    with AsyncLLM(tiny_folder, max_model_len=128) as llm, server_thread(llm) as client:
        expected = streamed_texts(stream(client, TEXT, **body))
        fail_step(monkeypatch, 5)
        assert streamed_texts(stream(client, TEXT, **body)) == expected
        counts = metrics(client)
        assert counts["vllm:replica_restarts_total"] == 1
        assert counts["vllm:inter_token_latency_seconds_count"] == 2 * 19

        launch = WorkerHost.launch
        monkeypatch.setattr(
            WorkerHost, "launch", lambda host, step: 1 / 0 if 319 in step.token_ids else launch(host, step=step)
        )
        message = error_of(client.post(TEXT, json={"prompt": [7, 319]}), 400)["message"]
        assert "ran alone" in message and "Traceback" not in message and "Traceback" in caplog.text
        post(client, TEXT, prompt=[7], max_tokens=1)


@pytest.mark.slow
def test_one_of_two_replicas_is_killed_and_comes_back(tiny_folder, tmp_path):
    def count(name, **labels):
        samples = (
            one for family in text_string_to_metric_families(client.get("/metrics").text) for one in family.samples
        )
        return sum(one.value for one in samples if one.name == f"vllm:{name}" and labels.items() <= one.labels.items())

    body = {"prompt": ["a", "b"], "max_tokens": 2000, "seed": 0, "ignore_eos": True}
    flags = (tiny_folder, "--data-parallel-size", 2, "--distributed-executor-backend", "mp")
    with server_process(tmp_path / "log", *flags) as (process, url), client_for(url) as client:
        with client.stream("POST", TEXT, json=body | {"stream": True}) as response:
            max(psutil.Process(process.pid).children(recursive=True), key=lambda child: child.memory_info().rss).kill()
            wait_until(lambda: count("replica_state", state="restarting") == 1)
            assert client.get("/ready").status_code == client.get("/health").status_code == 200
            texts = streamed_texts(events(response.read().decode()))
        wait_until(lambda: count("replica_state", state="ready") == 2)
        assert count("replica_restarts_total") == 1
        assert texts == streamed_texts([post(client, TEXT, **body)])


def test_an_engine_that_is_not_ready_is_still_alive(client, monkeypatch):
    assert client.get("/ready").status_code == 200
    monkeypatch.setattr(Engine, "is_ready", False)
    error_of(client.get("/ready"), 503)
    assert client.get("/health").status_code == 200


@pytest.mark.parametrize("path", LONG)
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (EngineError('the worker failed\nTraceback (most recent call last):\n  File "secret.py"'), 503),
        (KeyError("secret"), 500),
    ],
)
def test_no_stack_reaches_a_client(client, monkeypatch, path, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(AsyncLLM, "submit", fail)
    response = client.post(path, json=LONG[path])
    assert response.status_code == status and "secret" not in response.text
    assert "the server's log has the details" in response.json()["error"]["message"]


@pytest.mark.parametrize("kind", ["full disk", "closed pipe"])
def test_requests_go_on_when_the_log_cannot_be_written(llm, monkeypatch, kind):
    reader, writer = os.pipe()
    os.close(reader)
    broken = open("/dev/full" if kind == "full disk" else writer, "w")  # noqa: SIM115
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr(logging.getLogger("core_engine"), "level", logging.INFO)
    monkeypatch.setattr(sys, "stderr", broken)
    logs.show_logs()
    with server_thread(llm) as client:
        post(client, TEXT, prompt="a", max_tokens=1, novel_field=1)
    with pytest.raises(OSError):  # so the lines were tried
        broken.close()


@pytest.mark.parametrize("kind", ["full disk", "closed pipe", "unread pipe"])
def test_a_servers_log_never_waits_and_never_spoils_the_exit(kind):
    program = (
        "import logging; from core_engine import logs\n"
        "with logs.logging_in_background():\n"
        "    for _ in range(3 * logs.WAITING_LINES): logging.getLogger('core_engine').error('a' * 100)"
    )
    reader, writer = os.pipe()
    with open(reader) as unread, open(writer, "w") as pipe, open("/dev/full", "w") as full:
        if kind == "closed pipe":
            unread.close()
        subprocess.run(
            [sys.executable, "-c", program], stderr=full if kind == "full disk" else pipe, timeout=PATIENCE, check=True
        )
