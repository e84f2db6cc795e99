"""Admission by cost."""

import asyncio
import gc
import random
import tracemalloc
from contextlib import ExitStack, closing

import pytest
from core_engine import machine
from core_engine.cli import serve
from core_engine.engine.prompts import Prompts
from core_engine.server.answer import Answer
from core_engine.server.budget import Budget, Reservation
from core_engine.server.errors import ApiError
from core_engine.server.fields import QueuedRequest
from core_engine.server.growth import STRETCH_TOKENS, Growth
from core_engine.server.lifecycle import Server
from core_engine.server.service import Service
from core_engine.server.settings import ServerSettings
from core_engine.server.traffic import Traffic

from tests.server.serving import (
    CHAT,
    INPUT,
    MESSAGES,
    RESPONSES,
    TEXT,
    connect,
    error_of,
    metrics,
    post,
    raw_request,
    run_command,
    server_thread,
    stream,
    wait_until,
    wait_until_idle,
)
from tests.tiny import EOS

MIB = 2**20
LONG = {"prompt": "Hello", "max_tokens": 8000, "ignore_eos": True}


def reserved(client):
    return client.server.traffic.budget.used


def test_2048_long_prompts_with_prompt_logprobs_are_refused_after_a_few_are_read(client, monkeypatch):
    real, read = Prompts.encode, []
    monkeypatch.setattr(Prompts, "encode", lambda *given, **named: read.append(1) or real(*given, **named))
    before = metrics(client)["vllm:prompt_tokens_total"]
    error = error_of(client.post(TEXT, json={"prompt": ["q" * 7000] * 2048, "prompt_logprobs": 20}), 400)
    assert error["code"] == "request_too_large" and "one may take 1,024.0 MiB" in error["message"]
    assert len(read) < 16
    assert metrics(client)["vllm:prompt_tokens_total"] == before and reserved(client) == 0


def test_every_route_is_weighed(llm):
    words, ids = "q" * 3000, [5] * 3000
    said = [{"role": "user", "content": words}]
    bodies = {
        TEXT: LONG,
        CHAT: INPUT[CHAT] | {"max_tokens": 8000},
        RESPONSES: {"input": "Hello", "max_output_tokens": 8000},
        MESSAGES: INPUT[CHAT] | {"max_tokens": 8000},
        "/v1/messages/count_tokens": {"messages": said},
        "/tokenize": {"prompt": words},
        "/detokenize": {"tokens": ids},
        "/v1/embeddings": {"input": [words] * 100},
        "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "b", "more": ids * 5},
    }
    with server_thread(llm, request_memory_bytes=MIB) as client:
        for path, body in bodies.items():
            response = client.post(path, json=body)
            assert response.status_code == 400, path
            assert "one may take 0.5 MiB" in response.json()["error"]["message"], path
        post(client, CHAT, **INPUT[CHAT], max_tokens=5)
        wait_until(lambda: reserved(client) == 0)


def test_a_large_request_waits_for_room_while_small_ones_are_served(llm):
    large = LONG | {"n": 4}
    with server_thread(llm, request_memory_bytes=8 * MIB) as client:
        with connect(client) as first:
            first.sendall(raw_request(TEXT, **large))
            wait_until(lambda: metrics(client)["vllm:num_requests_running"])
            assert 2 * MIB < metrics(client)["vllm:request_memory_bytes"] < 4 * MIB
            refused = client.post(TEXT, json=large)
            assert "of the 8.0 MiB" in error_of(refused, 429)["message"] and refused.headers["retry-after"] == "1"
            post(client, TEXT, prompt="a", max_tokens=1)
        wait_until(lambda: reserved(client) == 0)
        wait_until_idle(client)
        post(client, TEXT, **large, stop=[chr(code) for code in range(32, 127)])


def test_an_answer_without_a_limit_is_weighed_as_it_grows_and_is_the_same(llm, client, monkeypatch):
    real, weights = Reservation.close, []
    monkeypatch.setattr(Reservation, "close", lambda self: weights.append(self.size) or real(self))
    body = INPUT[CHAT] | {"temperature": 0, "logprobs": True, "top_logprobs": 5, "min_tokens": 300}
    body |= {"logit_bias": {EOS: 100}}
    expected = post(client, CHAT, **body, max_tokens=301)
    wait_until(lambda: weights)
    with server_thread(llm, request_memory_bytes=8 * MIB) as small:  # 8,192 such tokens weigh 35 MiB
        assert post(small, CHAT, **body)["choices"] == expected["choices"]
        post(small, RESPONSES, input="Hello", logit_bias={EOS: 100})
    assert expected["usage"]["completion_tokens"] == 301 and weights[0] < weights[1] < 2 * weights[0]
    assert reserved(small) == small.server.traffic.budget.growing == 0


def test_an_answer_that_outgrows_the_budget_ends_with_an_error_even_if_nobody_reads_it(llm, monkeypatch):
    monkeypatch.setattr("core_engine.server.weights._OUTPUT_TOKEN", 1500)
    body = INPUT[CHAT] | {"ignore_eos": True}
    with server_thread(llm, request_memory_bytes=MIB) as client:
        error = error_of(client.post(CHAT, json=body), 400)
        assert "given up after 129 tokens" in error["message"] and "set max_tokens" in error["message"]
        *chunks, last = stream(client, CHAT, **body)
        assert last["error"] == error | {"message": last["error"]["message"]}
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)

        async def never_read(*_):
            await asyncio.Future()
            yield

        monkeypatch.setattr(Answer, "_follow", never_read)
        generated = metrics(client)["vllm:generation_tokens_total"]
        with connect(client) as connection:
            connection.sendall(raw_request(CHAT, **body, stream=True))
            wait_until(lambda: metrics(client)["vllm:generation_tokens_total"] > generated)
            wait_until_idle(client)
            assert metrics(client)["vllm:generation_tokens_total"] == generated + 129
        wait_until(lambda: reserved(client) == 0)


def test_answers_under_way_go_before_new_requests_and_the_largest_gives_way():
    budget = Budget(80 * STRETCH_TOKENS, by_key=False)

    def begun(token_bytes):
        (memory := Reservation(budget)).add(STRETCH_TOKENS * token_bytes, "")
        return Growth(memory, token_bytes, 10**6)

    large, small = begun(9), begun(1)
    with pytest.raises(ApiError, match="busy"):
        while True:
            Reservation(budget).add(1, "")
    assert large(STRETCH_TOKENS // 2) is None
    assert large(STRETCH_TOKENS).status == 429
    assert small(3 * STRETCH_TOKENS) is None and budget.used <= budget.size


def test_keys_share_the_places_in_the_queue(llm):
    service = Service(llm, ServerSettings(model_names=("tiny",), api_keys=("a", "b"), max_pending_requests=8))
    for sizes in ([1, 1, 1, 1], [1, 3], [2000]):
        with ExitStack() as held:
            for size in sizes:
                held.enter_context(service.admit(QueuedRequest(), size, 0))
            with pytest.raises(ApiError, match="this key would have 5 of the queue's 8 places"):
                held.enter_context(service.admit(QueuedRequest(), 1, 0))
            held.enter_context(service.admit(QueuedRequest(), 2, 1))
            with pytest.raises(ApiError, match="at most 8 prompts"):
                held.enter_context(service.admit(QueuedRequest(), 3, 1))


@pytest.mark.parametrize(
    ("free", "flags", "expected"),
    [(64_000, (), 2048), (1000, (), 250), (0, (), 64), (1000, ("--request-memory-bytes", "4G"), 4096)],
)
def test_the_default_budget_fits_the_memory_that_is_free(tiny_folder, monkeypatch, free, flags, expected):
    sizes = []
    monkeypatch.setattr(machine, "available_memory", lambda: free * MIB)
    monkeypatch.setattr(Server, "run", lambda self, _: sizes.append(self.traffic.budget.size))
    run_command(serve, tiny_folder, "--port", 0, "--no-isolate-workers", "--kv-cache-memory-bytes", "1M", *flags)
    assert sizes == [expected * MIB]


def test_a_body_takes_room_only_as_it_comes(client):
    with connect(client) as connection:
        connection.sendall(raw_request(TEXT, prompt="a" * 10**6)[:5000])
        assert 4000 < wait_until(lambda: reserved(client)) < 5000
    wait_until(lambda: reserved(client) == 0)


def test_one_key_cannot_take_the_room_of_another():
    budget = Budget(100, by_key=True)
    for _ in range(50):
        Reservation(budget, 0).add(1, "")
    with pytest.raises(ApiError) as refusal:
        Reservation(budget, 0).add(1, "")
    assert refusal.value.status == 429
    Reservation(budget, 1).add(25, "")


def test_one_key_cannot_take_every_place_with_small_requests():
    traffic = Traffic(ServerSettings(model_names=("tiny",), api_keys=("a", "b"), max_connections=16))
    with closing(asyncio.new_event_loop()) as loop:
        for _ in range(2):  # the places return
            with ExitStack() as held:
                for _ in range(7):
                    held.enter_context(traffic.answering(0, loop.create_future))
                with pytest.raises(ApiError, match="this key has 7 requests") as refusal:
                    held.enter_context(traffic.answering(0, loop.create_future))
                assert refusal.value.status == 429
                held.enter_context(traffic.answering(1, loop.create_future))


@pytest.mark.parametrize("by_key", [False, True])
def test_the_budget_is_never_passed_and_all_of_it_returns(by_key):
    rng, budget, statuses = random.Random(0), Budget(1000, by_key=by_key), set()
    held = [Reservation(budget, key % 3) for key in range(20)]
    for _ in range(2000):
        one = held[place := rng.randrange(20)]
        try:
            with one.meanwhile(rng.randrange(50), ""):
                if rng.random() < 0.2:
                    one.close()
                    held[place] = Reservation(budget, place % 3)
                one.add(rng.randrange(10 ** rng.randrange(4)), "")
                assert budget.used <= budget.size
        except ApiError as error:
            statuses.add(error.status)
        assert budget.used == sum(one.size for one in held)
    assert statuses == {400, 429, 503}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": [[300] * 200] * 2, "max_tokens": 1, "echo": True, "logprobs": 20, "prompt_logprobs": 20}),
        (CHAT, INPUT[CHAT] | {"n": 16, "max_tokens": 20, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}),
        (TEXT, {"prompt": ["a"] * 256, "max_tokens": 1}),
        (TEXT, {"prompt": ["a"] * 8, "max_tokens": 1, "logit_bias": dict.fromkeys(range(320), 1)}),
        ("/tokenize", {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 2000}]}),
        ("/tokenize", {"prompt": "q r " * 10_000, "return_token_strs": True}),
    ],
)
def test_a_request_takes_no_more_than_it_was_weighed_at(client, monkeypatch, path, body):
    """As far as Python's own allocations go. benchmarks/limits.py looks at the whole process."""
    real, weights = Reservation.close, []
    monkeypatch.setattr(Reservation, "close", lambda self: weights.append(self.size) or real(self))
    request = raw_request(path, "Connection: close\r\n", **body)

    def send():
        with connect(client) as connection:
            connection.sendall(request)
            assert connection.recv(12) == b"HTTP/1.1 200"
            while connection.recv(2**14):
                pass
        wait_until(lambda: reserved(client) == 0)

    send()  # what is made once
    gc.collect(1)
    tracemalloc.start()
    try:
        send()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    slack = MIB // 2  # a socket's buffer and a step's arrays
    assert weights[-1] / 8 < peak < weights[-1] + slack
