"""Real engines that lose a process in mid-generation."""

import asyncio
import signal
import subprocess
import sys

import pytest
from core_engine import AsyncLLM, EngineError, SamplingParams

from tests.distributed.hosts import is_gone, wait_for
from tests.distributed.models import GREEDY, PROMPTS, answers, assert_alike, workers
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
def test_losing_a_rank_fails_its_requests_and_ends_the_other_rank(backend, fault, tmp_path):
    async def scenario(llm, ranks):
        stream = llm.generate("one", ENDLESS)
        await anext(stream)
        ranks[1].send_signal(fault)
        with pytest.raises(EngineError, match=FAULTS[fault]) as raised:
            await last_of(stream)
        assert f"rank 1 (pid {ranks[1].pid} " in str(raised.value)
        with pytest.raises(EngineError, match="has stopped"):
            await last_of(llm.generate("one", GREEDY))

    with long_llm(tmp_path, backend, tensor_parallel_size=2) as llm:
        ranks = workers(backend)
        asyncio.run(scenario(llm, ranks))
        wait_for(lambda: all(is_gone(rank.pid) for rank in ranks))


@pytest.mark.parametrize(("backend", "fault"), cases(("mp", signal.SIGKILL)), indirect=["backend"])
def test_another_replica_takes_over_the_requests_that_have_sent_nothing(backend, fault, tmp_path):
    async def scenario(llm, replicas):
        streams = [llm.generate("one", ENDLESS) for _ in replicas]
        for stream in streams:
            await anext(stream)
        replicas[0].suspend()  # What is routed to it from now on cannot be answered by it.
        queued = [asyncio.create_task(last_of(llm.generate(prompt, GREEDY))) for prompt in PROMPTS * 2]
        await asyncio.sleep(0)
        replicas[0].send_signal(fault)
        with pytest.raises(EngineError, match=FAULTS[fault]):
            await last_of(streams[0])
        results = await asyncio.gather(*queued)
        assert not (await anext(streams[1])).finished
        await streams[1].aclose()
        return results

    with long_llm(tmp_path, backend, data_parallel_size=2) as llm:
        results = asyncio.run(scenario(llm, workers(backend)))
    assert_alike(results, answers(tmp_path) * 2)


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
