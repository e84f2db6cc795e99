import asyncio
import json
import logging
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from core_engine import ConfigError
from core_engine.cli import load_test, serve
from core_engine.server.app import build_app
from core_engine.server.settings import MAX_BODY_BYTES, MAX_MESSAGES, ServerSettings

from tests.server.serving import (
    CHAT,
    INPUT,
    MESSAGES,
    PATIENCE,
    RESPONSES,
    SERVE,
    client_for,
    connect,
    events,
    metrics,
    post,
    raw_request,
    run_command,
    server_process,
    server_thread,
    stream,
    streamed_texts,
    wait_until,
    wait_until_idle,
)

PATH = "/v1/completions"
LONG = {"prompt": "Hello", "max_tokens": 8000, "ignore_eos": True}
CONVERSATIONS = (CHAT, RESPONSES, MESSAGES)


def reply_of(path, tokens, **fields):
    """A request for a reply of that length."""
    body = (
        {"input": "Hello", "max_output_tokens": tokens} if path == RESPONSES else INPUT[CHAT] | {"max_tokens": tokens}
    )
    return body | {"ignore_eos": True} | fields


@contextmanager
def unread_request(client, path=PATH, **body):
    """A running request whose client reads nothing, and hangs up at the end."""
    wait_until_idle(client)
    with connect(client) as connection:
        connection.sendall(raw_request(path, **body))
        wait_until(lambda: metrics(client)["vllm:num_requests_running"])
        yield


@contextmanager
def server_log():
    records, handler, logger = [], logging.Handler(), logging.getLogger("core_engine.server")
    handler.emit = lambda record: records.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield records
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *[(PATH, LONG | body) for body in ({"stream": True}, {}, {"prompt": ["a", "b"], "n": 2, "stream": True})],
        *[(path, reply_of(path, 8000, stream=stream)) for path in CONVERSATIONS for stream in (True, False)],
    ],
)
def test_a_client_that_hangs_up_stops_its_work_and_returns_its_blocks(client, path, body):
    before = metrics(client)["vllm:generation_tokens_total"]
    with unread_request(client, path, **body):
        assert metrics(client)["vllm:kv_cache_usage_perc"] > 0
    wait_until_idle(client)
    assert metrics(client)["vllm:generation_tokens_total"] - before < LONG["max_tokens"]


def test_nothing_piles_up_for_a_reader_that_stalls(client, llm):
    body, sent = {**LONG, "max_tokens": 100, "seed": 0}, []

    async def stall(message):
        await asyncio.to_thread(wait_until_idle, client)
        sent.append(message.get("body", b""))

    async def request():
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": json.dumps({**body, "stream": True}).encode()})
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": PATH, "query_string": b"", "headers": headers}
        await build_app(llm, ServerSettings(model_names=("tiny",)))(scope, inbox.get, stall)

    asyncio.run(request())
    chunks = events(b"".join(sent).decode())
    assert len(chunks) <= 2
    assert streamed_texts(chunks) == streamed_texts([post(client, PATH, **body)])


def test_a_request_id_is_refused_while_it_is_in_use(client):
    with unread_request(client, request_id="mine", **LONG):
        response = client.post(PATH, json={"prompt": "a", "request_id": "mine"})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "request_id")
        assert metrics(client)["vllm:num_requests_running"] == 1
    wait_until_idle(client)
    assert post(client, PATH, prompt="a", request_id="mine")["id"] == "cmpl-mine"


def test_a_full_queue_answers_429_until_there_is_room(llm):
    with server_thread(llm, max_pending_requests=2) as client:
        with unread_request(client, **LONG):
            post(client, PATH, prompt="a")
            response = client.post(PATH, json={"prompt": ["a", "b"]})
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert response.json()["error"]["type"] == "rate_limit_error"
        wait_until_idle(client)
        post(client, PATH, prompt=["a", "b", "c"])


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_every_api_has_the_same_limits_metrics_and_log(llm, path):
    with server_log() as lines, server_thread(llm, max_pending_requests=1) as client:
        with unread_request(client, **LONG):
            full = client.post(path, json=reply_of(path, 1))
            assert (full.status_code, full.headers["retry-after"]) == (429, "1")
            assert full.json()["error"]["type"] == "rate_limit_error"
        wait_until_idle(client)
        assert client.post(path, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
        many = {"input" if path == RESPONSES else "messages": INPUT[CHAT]["messages"] * (MAX_MESSAGES + 1)}
        assert str(MAX_MESSAGES) in client.post(path, json=reply_of(path, 1, **many)).json()["error"]["message"]
        before = metrics(client)
        for streams in (True, False):
            assert client.post(path, json=reply_of(path, 5, stream=streams)).status_code == 200
        wait_until_idle(client)
        after = metrics(client)
    expected = {
        "generation_tokens_total": 10,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {name: after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in expected} == expected
    assert sum(f"POST {path} 200" in line and "completion_tokens=5" in line for line in lines) == 2


def test_a_short_request_does_not_wait_for_anothers_2000_prompts(client):
    with unread_request(client, **LONG | {"prompt": ["a"] * 2000, "max_tokens": 40}):
        post(client, PATH, prompt="b", max_tokens=1)
        assert metrics(client)["vllm:num_requests_waiting"] > 0
    wait_until_idle(client)


def test_metrics_count_what_was_served(client):
    wait_until_idle(client)
    body = {"prompt": list(range(100, 200)), "max_tokens": 5, "ignore_eos": True}
    before = metrics(client)
    stream(client, PATH, **body)
    cached = post(client, PATH, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]
    wait_until_idle(client)
    after = metrics(client)
    expected = {
        "prompt_tokens_total": 200,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 200,
        "prefix_cache_hits_total": cached,
        "num_preemptions_total": 0,
        "request_queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {name: after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in expected} == expected


def test_each_request_logs_one_line_without_its_text(llm):
    with server_log() as lines, server_thread(llm) as client:
        for _ in range(2):
            answer = post(client, PATH, prompt="a secret", max_tokens=3, ignore_eos=True, novel_field=1)
        client.get("/a%0Aforged line")
    _, warning, _, served, lost = lines
    assert "novel_field" in warning
    assert f"POST {PATH} 200" in served and answer["id"] in served and "completion_tokens=3" in served
    assert "GET /a%0Aforged%20line 404" in lost
    assert "secret" not in "".join(lines)


@pytest.mark.parametrize("pace", [("--concurrency", 3), ("--rate", 200)])
def test_the_load_test_reports_what_the_server_did(client, capsys, pace):
    before = metrics(client)["vllm:prompt_tokens_total"]
    arguments = ("--url", client.base_url, "--num-requests", 6, "--output-tokens", 9, "--prompt-words", 4, *pace)
    assert run_command(load_test, *arguments, model=None, json=True) == 0
    report = json.loads(capsys.readouterr().out)
    wait_until_idle(client)
    assert (report["completed"], report["output_tokens"]) == (6, 54)
    assert report["prompt_tokens"] == metrics(client)["vllm:prompt_tokens_total"] - before
    assert 0 < report["time_to_first_token_ms"]["p50"] <= report["request_latency_ms"]["p99"]


def test_the_load_test_fails_when_requests_do(client, capsys):
    assert run_command(load_test, "--url", client.base_url, "--num-requests", 2, model="other") == 1
    assert "2 failed: HTTP 404" in capsys.readouterr().err


def test_percentiles_are_by_nearest_rank():
    traces = [load_test.Trace(0, [second, second + 2]) for second in range(1, 101)]
    report = load_test.summarize(traces, seconds=50)
    assert report["time_to_first_token_ms"] == {"p50": 50_000, "p90": 90_000, "p99": 99_000}
    assert (report["time_between_tokens_ms"]["p99"], report["output_tokens_per_second"]) == (2000, 4)


def test_a_taken_port_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        ended = subprocess.run([*SERVE, tmp_path / "absent", "--port", port], capture_output=True, text=True)
    assert ended.returncode == 1
    assert port in ended.stderr and "in use" in ended.stderr and "Traceback" not in ended.stderr


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--chat-template", "absent.jinja"),
        ("--chat-template", "{% if %}"),
        ("--api-key", ""),
        ("--request-memory-bytes", "2"),
        ("--max-connections", str(2**31)),
        ("--allowed-origins", "[*]"),
        ("--ssl-certfile", "absent.pem"),
        ("--ssl-keyfile", "key.pem"),
    ],
)
def test_a_bad_setting_is_reported_before_the_model_is_looked_at(tmp_path, flag, value):
    with pytest.raises(ConfigError, match=flag):
        run_command(serve, tmp_path, "--port", 0, flag, value)


def test_sigterm_lets_running_requests_finish_and_then_exits(tiny_folder, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_bytes(b"\xef\xbb\xbfa\r\n{{ messages[0].content }}\r\n")
    arguments = ("--model", tiny_folder, "--dtype", "auto", "--chat-template", template)
    arguments += ("--allowed-origins", '["http://app.test"]', "--uvicorn-log-level", "warning", "--enable-log-requests")
    with server_process(tmp_path / "log", *arguments) as (process, url), client_for(url) as client:
        tokens = post(client, "/tokenize", messages=[{"role": "user", "content": "b"}])["tokens"]
        assert post(client, "/detokenize", tokens=tokens) == {"prompt": "a\nb"}
        assert "access-control-allow-origin" in client.get("/version", headers={"Origin": "http://app.test"}).headers

        body = {**LONG, "max_tokens": 600, "stream": True, "stream_options": {"include_usage": True}}
        with client.stream("POST", PATH, json=body) as response:
            for each in (*psutil.Process(process.pid).children(), process):  # as systemd does
                each.send_signal(signal.SIGTERM)
            assert events(response.read().decode())[-1]["usage"]["completion_tokens"] == 600
        assert process.wait(PATIENCE) == 0
    assert "has died" not in (tmp_path / "log").read_text()


def test_when_the_engine_gives_up_requests_get_errors_health_fails_and_the_server_exits(tiny_folder, tmp_path):
    arguments = (tiny_folder, "--distributed-executor-backend", "mp", "--max-restarts", 0)
    with (
        server_process(tmp_path / "log", *arguments) as (process, url),
        client_for(url) as client,
        ThreadPoolExecutor() as pool,
        client.stream("POST", PATH, json={**LONG, "stream": True}) as streamed,
    ):
        whole = pool.submit(client.post, PATH, json=LONG)
        wait_until(lambda: metrics(client)["vllm:num_requests_running"] == 2)
        max(psutil.Process(process.pid).children(recursive=True), key=lambda child: child.memory_info().rss).kill()

        assert whole.result().status_code == 503
        assert client.get("/health").status_code == client.get("/ready").status_code == 503
        assert events(streamed.read().decode())[-1]["error"]["type"] == "server_error"
        assert process.wait(PATIENCE) == 1


@pytest.mark.parametrize(
    ("path", "field", "call"),
    [
        (CHAT, "tool_calls", {"function": {"name": "f"}}),
        (MESSAGES, "content", {"type": "tool_use", "id": "a", "name": "f", "input": {}}),
    ],
)
def test_calls_have_the_limit_that_messages_have(client, path, field, call):
    messages = [{"role": "assistant", field: [call] * (MAX_MESSAGES // 2 + 1)}] * 2
    refusal = client.post(path, json={"messages": messages, "max_tokens": 1})
    assert refusal.status_code == 400 and f"more than {MAX_MESSAGES} tool calls" in refusal.text
