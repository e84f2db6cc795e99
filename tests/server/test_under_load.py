import asyncio
import contextlib
import random

import httpx
import psutil
import pytest

from tests.server.serving import (
    PATIENCE,
    client_for,
    events,
    metrics,
    post,
    server_process,
    streamed_texts,
    wait_until_idle,
)

pytestmark = pytest.mark.slow

PATH = "/v1/completions"


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    """The pool is too small for all the clients at once, so they wait and are preempted."""
    log = tmp_path_factory.mktemp("load") / "log"
    flags = ("--max-model-len", 512, "--block-size", 32, "--num-gpu-blocks-override", 128)
    with server_process(log, tiny_folder, *flags) as (process, url), client_for(url) as client:
        yield psutil.Process(process.pid), client
    assert "Traceback" not in log.read_text()


def concurrent_client(client):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(base_url=client.base_url, timeout=PATIENCE, limits=limits, trust_env=False)


def test_256_clients_of_which_a_third_hang_up(server):
    _, client = server
    rng = random.Random(0)
    bodies = [{"prompt": f"story {seed}", "seed": seed, "max_tokens": 96, "ignore_eos": True} for seed in range(256)]
    quitters = set(rng.sample(range(256), 85))
    answers, health = {}, []

    async def stay(http, number):
        streamed = bool(number % 2)
        response = await http.post(PATH, json={**bodies[number], "stream": streamed})
        answers[number] = streamed_texts(events(response.text) if streamed else [response.json()])

    async def hang_up(http, number):
        body = {**bodies[number], "max_tokens": 480, "stream": bool(number % 2)}
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(http.post(PATH, json=body), rng.uniform(0, 3))

    async def crowd():
        async with concurrent_client(client) as http:
            everyone = asyncio.gather(*((hang_up if n in quitters else stay)(http, n) for n in range(256)))
            while not everyone.done():
                health.append((await http.get("/health")).status_code)
                await asyncio.sleep(0.05)
            await everyone

    asyncio.run(crowd())
    wait_until_idle(client)
    assert set(health) == {200}
    assert metrics(client)["vllm:e2e_request_latency_seconds_count"] < 256
    assert answers == {n: streamed_texts([post(client, PATH, **bodies[n])]) for n in set(range(256)) - quitters}


def test_memory_is_flat_over_5000_requests(server):
    process, client = server

    def body(number):
        common = {"max_tokens": 4, "stream": bool(number % 2), "seed": number}
        return [
            (PATH, {"prompt": f"story {number} " * 8, "logprobs": 2, "echo": True, **common}),
            (PATH, {"prompt": ["a", str(number)], "n": 2, **common}),
            (PATH, {"prompt": "a", "guided_regex": f"[a-z]+{number}", **common}),
            (PATH, {"prompt": [10_000 + number], **common}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": str(number)}], **common}),
        ][number % 5]

    async def resident_after(numbers):
        async def work(http):
            for number in numbers:
                path, json = body(number)
                assert (await http.post(path, json=json)).status_code == (400 if number % 5 == 3 else 200)

        async with concurrent_client(client) as http:
            await asyncio.gather(*(work(http) for _ in range(16)))
        return process.memory_info().rss

    warm = asyncio.run(resident_after(iter(range(1000))))
    growth = asyncio.run(resident_after(iter(range(1000, 6000)))) - warm
    print(f"{warm / 2**20:.0f} MiB grew by {growth / 2**20:.1f} MiB")
    assert growth < 8 * 2**20
