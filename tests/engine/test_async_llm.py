import asyncio
from contextlib import aclosing

import pytest
from core_engine import AsyncLLM, EngineError, RequestError, SamplingParams

ENDLESS = SamplingParams(max_tokens=4000, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(llama):
    with AsyncLLM(llama) as engine:
        yield engine


async def collect(stream):
    return [output async for output in stream]


def test_streams_are_cumulative_and_end_as_the_offline_result(engine, llm):
    params = [SamplingParams(seed=seed, max_tokens=30, n=1 + seed % 2, logprobs=1) for seed in range(6)]

    async def main():
        return await asyncio.gather(*(collect(engine.generate("Hello", own)) for own in params))

    for outputs, offline in zip(asyncio.run(main()), llm.generate(["Hello"] * 6, params), strict=True):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        assert outputs[-1].outputs == offline.outputs
        assert all(offline.outputs[0].text.startswith(output.outputs[0].text) for output in outputs)


def test_abort_ends_a_stream_and_frees_its_id_and_blocks(engine):
    async def main():
        stream = engine.generate("Hello", ENDLESS, "mine")
        await anext(stream)
        with pytest.raises(RequestError, match="'mine' is in use"):
            await anext(engine.generate("Hello", ENDLESS, "mine"))
        await engine.abort("mine")
        successor = asyncio.create_task(collect(engine.generate("Hello", SamplingParams(ignore_eos=True), "mine")))
        last = (await collect(stream))[-1]
        assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
        assert (await successor)[-1].outputs[0].finish_reason == "length"
        await engine.abort("mine")

    asyncio.run(main())
    assert engine.engine.stats().blocks_used == 0


def test_leaving_a_stream_aborts_its_request(engine):
    async def main():
        async with aclosing(engine.generate("Hello", ENDLESS)) as stream:
            await anext(stream)
        await collect(engine.generate("Hello", SamplingParams(max_tokens=1)))

    asyncio.run(main())
    assert engine.engine.stats().blocks_used == 0


def test_closing_fails_the_streams_in_flight(llama):
    async def main():
        with AsyncLLM(llama) as engine:
            stream = engine.generate("Hello", ENDLESS)
            await anext(stream)
        with pytest.raises(EngineError, match="closed"):
            await collect(stream)

    asyncio.run(main())
