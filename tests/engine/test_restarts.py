"""Real models whose worker, in this process, raises at a chosen step. tests/distributed kills real processes."""

import os
import shutil
import threading

import pytest
from core_engine import LLM, EngineError, RequestError, SamplingParams, StructuredOutputs
from core_engine.engine.outputs import ReplicaStats
from core_engine.runner.host import WorkerHost
from safetensors.torch import load_file

from tests.engine.faults import fail_step

SMALL = {"device": "cpu", "max_model_len": 128}
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=2)


def answers(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


def test_every_kind_of_request_goes_on_with_the_same_bits(llama, monkeypatch):
    common = {"max_tokens": 12, "logprobs": 1, "seed": 3}
    params = [
        GREEDY,
        SamplingParams(n=3, presence_penalty=0.5, prompt_logprobs=1, ignore_eos=True, **common),
        SamplingParams(use_beam_search=True, temperature=0, n=2, ignore_eos=True, **common),
        SamplingParams(structured_outputs=StructuredOutputs(regex="[a-f]{40}"), **common),
        SamplingParams(logits_processors=[lambda ids, logits: logits.roll(len(ids))], ignore_eos=True, **common),
    ]
    prompts = ["The quick brown fox"] * len(params)
    with LLM(llama, **SMALL) as llm:
        expected = answers(llm.generate(prompts, params))
        for restarts, step in enumerate((0, 5), 1):
            fail_step(monkeypatch, step)
            assert answers(llm.generate(prompts, params)) == expected
            stats = llm.engine.stats()
            assert stats.replicas == (ReplicaStats("ready", restarts),) and not stats.blocks_used


def test_a_prompt_that_crashes_its_worker_alone_fails(llama, monkeypatch, caplog):
    launch = WorkerHost.launch
    monkeypatch.setattr(
        WorkerHost, "launch", lambda host, step: 1 / 0 if 319 in step.token_ids else launch(host, step=step)
    )
    prompts = [{"prompt_token_ids": ids} for ids in ([5, 6], [7, 319], [8, 9])]
    with LLM(llama, **SMALL) as llm:
        expected = answers(llm.generate(prompts[::2], GREEDY))
        with pytest.raises(RequestError, match=r"prompts\[1\].*ran alone \(ZeroDivisionError") as raised:
            llm.generate(prompts, GREEDY)
    assert answers(raised.value.results[::2]) == expected
    assert "Traceback" in caplog.text and "Traceback" not in str(raised.value)


def test_a_replica_never_comes_back_without_the_weights_that_were_loaded_into_it(llama, monkeypatch):
    with LLM(llama, **SMALL) as llm:
        llm.load_weights({name: 2 * tensor for name, tensor in load_file(llama / "model.safetensors").items()})
        fail_step(monkeypatch, 2)
        with pytest.raises(EngineError, match=r"(?s)a fault.*not restarted.*load_weights"):
            llm.generate("one", GREEDY)
        assert llm.engine.failure and not llm.engine.is_ready


def test_a_replica_that_has_slept_and_woken_is_restarted(llama, monkeypatch):
    with LLM(llama, enable_sleep_mode=True, **SMALL) as llm:
        expected = answers(llm.generate("one", GREEDY))
        for _ in range(2):
            llm.sleep()
            assert not llm.engine.is_ready
            llm.wake_up()
            fail_step(monkeypatch, 2)
            assert answers(llm.generate("one", GREEDY)) == expected


def test_a_replica_never_comes_back_with_files_that_have_changed(llama, tmp_path, monkeypatch):
    folder = shutil.copytree(llama, tmp_path / "model")
    with LLM(folder, max_restarts=1, **SMALL) as llm:
        os.utime(folder / "model.safetensors", (1, 1))
        fail_step(monkeypatch, 2)
        with pytest.raises(EngineError, match="have changed since the engine started"):
            llm.generate("one", GREEDY)


def test_closing_in_the_middle_of_a_restart_ends_the_requests_and_the_new_workers(llama, monkeypatch):
    load, close, closed = WorkerHost.load, WorkerHost.close, set()
    with LLM(llama, **SMALL) as llm:
        closer = threading.Thread(target=llm.close)

        def load_while_closing(host, **options):
            closer.start()
            while not llm.engine.failure:
                closer.join(0.01)
            return load(host, **options)

        monkeypatch.setattr(WorkerHost, "load", load_while_closing)
        monkeypatch.setattr(WorkerHost, "close", lambda host: closed.add(host) or close(host))
        fail_step(monkeypatch, 2)
        with pytest.raises(EngineError, match="it was closed"):
            llm.generate("one", GREEDY)
        closer.join()
    assert len(closed) == 2
