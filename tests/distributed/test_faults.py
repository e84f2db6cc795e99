"""Real engines that lose a process in mid-generation."""

import asyncio
import re
import signal
import subprocess
import sys

import psutil
import pytest
from core_engine import AsyncLLM, EngineError, SamplingParams, StructuredOutputs

from tests.distributed.hosts import is_gone, wait_for
from tests.distributed.models import GREEDY, PROMPTS, workers
from tests.server.serving import client_for, metrics, server_process, wait_until
from tests.tiny import tiny_checkpoint

LENGTH = 100_000
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
FAULTS = {signal.SIGKILL: "killed by SIGKILL", signal.SIGSTOP: r"(?s)worker_timeout.*was stopped"}

DRIVER = """
import asyncio, sys
from core_engine import AsyncLLM, SamplingParams

async def main():
    llm = AsyncLLM(sys.argv[1], device="cpu", tensor_parallel_size=2, distributed_executor_backend=sys.argv[2])
    async for _ in llm.generate("one", SamplingParams(max_tokens=None, ignore_eos=True)):
        print("generating", flush=True)

asyncio.run(main())
"""


def cases(*quick):
    slow = pytest.mark.slow
    return [
        pytest.param(backend, fault, id=f"{backend}-{fault.name}", marks=() if (backend, fault) in quick else slow)
        for backend in ("mp", "ray")
        for fault in FAULTS
    ]


def long_llm(folder, backend, worker_timeout=5, **options):
    tiny_checkpoint(folder, max_position_embeddings=LENGTH)
    return AsyncLLM(
        folder, device="cpu", distributed_executor_backend=backend, worker_timeout=worker_timeout, **options
    )


async def last_of(stream):
    return [output async for output in stream][-1]


@pytest.mark.parametrize(("backend", "fault"), cases(("mp", signal.SIGSTOP)), indirect=["backend"])
@pytest.mark.slow
def test_without_restarts_losing_a_rank_fails_its_requests_and_ends_the_other_rank(backend, fault, tmp_path):
    async def scenario(llm, ranks):
        stream = llm.generate("one", ENDLESS)
        await anext(stream)
        ranks[1].send_signal(fault)
        with pytest.raises(EngineError, match=FAULTS[fault]) as raised:
            await last_of(stream)
        assert f"rank 1 (pid {ranks[1].pid} " in str(raised.value)
        with pytest.raises(EngineError, match="has stopped"):
            await last_of(llm.generate("one", GREEDY))

    with long_llm(tmp_path, backend, tensor_parallel_size=2, max_restarts=0) as llm:
        ranks = workers(backend)
        asyncio.run(scenario(llm, ranks))
        wait_for(lambda: all(is_gone(rank.pid) for rank in ranks))


@pytest.mark.parametrize(("backend", "fault"), cases(("mp", signal.SIGKILL)), indirect=["backend"])
@pytest.mark.parametrize(
    ("replicas", "ranks"),
    [(2, 1), pytest.param(1, 1, marks=pytest.mark.slow), pytest.param(1, 2, marks=pytest.mark.slow)],
)
def test_streams_go_on_unchanged_and_the_replica_comes_back(backend, fault, replicas, ranks, tmp_path, caplog):
    common = {"max_tokens": 500, "seed": 1, "logprobs": 0}
    kinds = [
        SamplingParams(structured_outputs=StructuredOutputs(regex="[a-f]*x{2000}"), **common),
        SamplingParams(n=2, ignore_eos=True, **common),
    ]

    async def outputs(llm, victim=None):
        streams = [llm.generate(prompt, params) for params in kinds for prompt in PROMPTS[:2]]
        for stream in streams:
            await anext(stream)
        if victim:
            victim.send_signal(fault)
        return [(await last_of(stream)).outputs for stream in streams]

    with long_llm(tmp_path, backend, data_parallel_size=replicas, tensor_parallel_size=ranks) as llm:
        first, *_ = workers(backend)
        assert asyncio.run(outputs(llm, first)) == asyncio.run(outputs(llm))
        wait_for(lambda: sum(one.restarts for one in llm.engine.stats().replicas) == 1)
        assert is_gone(first.pid) and len(workers(backend)) == replicas * ranks
        assert re.search(FAULTS[fault], caplog.text)


@pytest.mark.slow
def test_a_server_shows_its_restarts_and_exits_when_its_worker_keeps_dying(tmp_path):
    with (
        server_process(tmp_path / "log", tiny_checkpoint(tmp_path), "--max-restarts", 1) as (server, url),
        client_for(url) as client,
    ):
        children = psutil.Process(server.pid).children
        children()[0].kill()
        wait_until(lambda: client.get("/ready").status_code == 503)
        assert client.get("/health").status_code == 200 and 'state="restarting"} 1.0' in client.get("/metrics").text
        wait_until(lambda: client.get("/ready").status_code == 200)
        assert metrics(client)["vllm:replica_restarts_total"] == 1
        children()[0].kill()
        assert server.wait(120) == 1
    assert "max_restarts is 1" in (tmp_path / "log").read_text()


def test_closing_an_engine_does_not_wait_for_a_stopped_worker(tmp_path):
    async def scenario(llm, worker):
        stream = llm.generate("one", ENDLESS)
        await anext(stream)
        worker.suspend()
        await asyncio.wait_for(asyncio.to_thread(llm.close), 60)
        with pytest.raises(EngineError):
            await last_of(stream)

    with long_llm(tmp_path, "mp", worker_timeout=120) as llm:
        [worker] = workers("mp")
        asyncio.run(scenario(llm, worker))
    assert is_gone(worker.pid)


@pytest.mark.slow
def test_no_worker_outlives_a_driver_killed_in_mid_generation(backend, tmp_path):
    folder = tiny_checkpoint(tmp_path, max_position_embeddings=LENGTH)
    with subprocess.Popen([sys.executable, "-c", DRIVER, folder, backend], stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"generating\n"
            ranks = workers(backend)
        finally:
            driver.kill()
    assert len(ranks) == 2
    wait_for(lambda: all(is_gone(rank.pid) for rank in ranks))
