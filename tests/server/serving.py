"""Real servers on loopback: in a thread for tiny models, or as `core-engine serve` in a process."""

import argparse
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import openai
from core_engine.chat.request import ChatSettings
from core_engine.cli.serve import claim_port
from core_engine.server.lifecycle import Server
from core_engine.server.settings import ServerSettings
from prometheus_client.parser import text_string_to_metric_families

SERVE = [sys.executable, "-c", "import sys; from core_engine.cli.main import main; sys.exit(main())", "serve"]
PATIENCE = 300
TEXT, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
INPUT = {TEXT: {"prompt": "Hello"}, CHAT: {"messages": [{"role": "user", "content": "Hello"}]}}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def client_for(url, **options):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, **options)


@contextmanager
def server_thread(llm, chat_template=None, **settings):
    """Yields a client, whose `server` is the server."""
    settings.setdefault("chat", ChatSettings(chat_template=chat_template))
    server = Server(llm, ServerSettings(model_names=("tiny", "alias"), **settings))
    with claim_port("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            with client_for(url) as client:
                client.server = server
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def server_process(log, *arguments, **options):
    """Yields the process and its URL. Its standard error goes to the file `log`."""

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"at (https?://127\.0\.0\.1:\d+)", log.read_text())

    with log.open("w") as sink:
        process = subprocess.Popen([*SERVE, *map(str, arguments), "--port", "0"], stderr=sink, **options)
    try:
        yield process, wait_until(announced)[1]
    finally:
        process.kill()
        process.wait()


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=PATIENCE)


def raw_request(path, headers="", **body):
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{headers}"
    return f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode()


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    is_anthropics = response.url.path.startswith(MESSAGES)
    assert error.keys() == {"message", "type", *(() if is_anthropics else ("param", "code"))}
    return error


def sdk_for(client, key="unused"):
    return openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key=key, max_retries=0, timeout=PATIENCE)


def run_command(command, *arguments, **defaults):
    parser = argparse.ArgumentParser()
    parser.set_defaults(**defaults)
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, arguments)))


def events(text):
    *chunks, done = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


def stream(client, path, **body):
    response = client.post(path, json={**body, "stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return events(response.text)


def streamed_texts(chunks):
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        piece = choice["text"] if "text" in choice else choice["delta"].get("content", "")
        texts[choice["index"]] = texts.get(choice["index"], "") + piece
    return [texts[index] for index in range(len(texts))]


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def wait_until_idle(client):
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    wait_until(lambda: not any(map(metrics(client).get, gauges)))
