import asyncio
import gc
import json
import math
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_engine import LLM, ConfigError, EngineError, RequestError, SamplingParams

from tests.tiny import BOS, tiny_checkpoint

PROMPT = "The capital of France is"


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12} | options)


def first(llm, params, prompt=PROMPT):
    return llm.generate(prompt, params)[0].outputs[0]


def test_results_come_in_order_and_can_be_pickled(llm):
    results = llm.generate(["one", "two", {"prompt_token_ids": [5, 6]}], [greedy(max_tokens=n) for n in (9, 1, 4)])
    assert [(r.prompt, len(r.outputs[0].token_ids), r.finished) for r in results] == [
        ("one", 9, True),
        ("two", 1, True),
        (None, 4, True),
    ]
    assert pickle.loads(pickle.dumps(results)) == results
    assert llm.generate([]) == []


def test_three_samples_with_a_seed_differ_and_repeat(llm):
    def samples(seed):
        return [tuple(o.token_ids) for o in llm.generate(PROMPT, SamplingParams(n=3, seed=seed))[0].outputs]

    assert len(set(samples(1))) == 3
    assert samples(1) == samples(1) != samples(2)


def test_best_of_returns_the_likeliest_samples(llm):
    every = llm.generate(PROMPT, SamplingParams(n=5, seed=3, logprobs=0))[0].outputs
    best = llm.generate(PROMPT, SamplingParams(n=2, best_of=5, seed=3))[0].outputs
    assert [o.token_ids for o in best] == [o.token_ids for o in sorted(every, key=lambda o: -o.cumulative_logprob)[:2]]


def test_the_engines_seed_decides_unseeded_requests(llama):
    def texts(seed):
        with LLM(llama, seed=seed) as llm:
            return [result.outputs[0].token_ids for result in llm.generate([PROMPT] * 2)]

    once = texts(1)
    assert once == texts(1) != texts(2) and once[0] != once[1]


def test_a_stop_id_ends_the_output_and_stays_out_of_its_text(llm):
    ids = first(llm, greedy()).token_ids
    stop = next(id for id in ids[2:] if id not in ids[:2])
    output = first(llm, greedy(stop_token_ids=[stop]))
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (ids[: ids.index(stop) + 1], "stop", stop)
    assert output.text == llm.get_tokenizer().decode(output.token_ids[:-1])
    assert stop not in first(llm, greedy(stop_token_ids=[stop], min_tokens=11)).token_ids[:11]


def test_each_eos_id_stops_unless_ignored(tmp_path):
    folder = tiny_checkpoint(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 7, 9]}))
    with LLM(folder) as llm:
        for eos in (1, 7, 9):
            output = first(llm, greedy(logit_bias={eos: 100}))
            assert (output.token_ids, output.text, output.finish_reason, output.stop_reason) == (
                [eos],
                "",
                "stop",
                None,
            )
            assert first(llm, greedy(logit_bias={eos: 100}, ignore_eos=True)).token_ids == [eos] * 12


def test_an_id_past_the_tokenizers_vocabulary_has_no_text(tmp_path):
    with LLM(tiny_checkpoint(tmp_path, vocab_size=384)) as llm:
        output = first(llm, greedy(logit_bias={380: 100}, logprobs=1))
    assert (output.token_ids, output.text) == ([380] * 12, "")


def test_logprobs_hold_the_chosen_token_and_the_best(llm):
    output = first(llm, SamplingParams(seed=0, logprobs=3, temperature=2))
    for id, table in zip(output.token_ids, output.logprobs, strict=True):
        assert {1, 2, 3} <= {entry.rank for entry in table.values()} and len(table) == 3 + (table[id].rank > 3)
    chosen = [table[id].logprob for id, table in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(math.fsum(chosen))


def test_a_wholly_cached_prompt_gives_the_same_tokens_and_every_prompt_logprob(llama):
    prompt = {"prompt_token_ids": list(range(2, 66))}
    with LLM(llama, block_size=16) as llm:
        cold, warm, scored = (llm.generate(prompt, greedy(prompt_logprobs=n))[0] for n in (None, None, 0))
        salted = [llm.generate(prompt | {"cache_salt": salt}, greedy())[0].num_cached_tokens for salt in "aba"]
        [only_scored] = llm.generate(prompt, greedy(prompt_logprobs=0, max_tokens=0))
    assert (cold.num_cached_tokens, warm.num_cached_tokens, salted) == (0, 48, [0, 0, 48])
    assert cold.outputs == warm.outputs == scored.outputs
    assert scored.prompt_logprobs[0] is None
    assert [next(iter(table)) for table in scored.prompt_logprobs[1:]] == prompt["prompt_token_ids"][1:]
    assert (only_scored.prompt_logprobs, only_scored.outputs[0].token_ids) == (scored.prompt_logprobs, [])


def test_truncation_keeps_the_end_of_the_prompt(llm):
    [result] = llm.generate({"prompt_token_ids": list(range(300))}, greedy(truncate_prompt_tokens=5))
    assert result.prompt_token_ids == list(range(295, 300))
    [result] = llm.generate({"prompt_token_ids": list(range(300))}, greedy(truncate_prompt_tokens=-1, ignore_eos=True))
    assert (len(result.prompt_token_ids), len(result.outputs[0].token_ids)) == (256 - 12, 12)


def test_a_template_in_its_own_file_is_found_and_gives_one_bos(llama, llm):
    assert (llama / "chat_template.jinja").exists()
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    plain, in_parts = llm.chat([[{"role": "user", "content": "Hello"}], parts], greedy())
    assert plain.prompt_token_ids.count(BOS) == 1 and plain.prompt.endswith("assistant:")
    assert plain.outputs == in_parts.outputs


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [320]}, "from 0 to 319, not 320"),
        ({"prompt_token_ids": [-1]}, "not -1"),
        ({"prompt_token_ids": [5] * 256}, "256 tokens"),
        ("x" * 10**6, "1000000 characters"),
        ("a\ud800", "not valid Unicode"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "reads only text"),
        (7, "not int"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_one_bad_prompt_refuses_its_batch_and_the_engine_goes_on(llm, prompt, message):
    before = llm.engine.stats().prompt_tokens
    with pytest.raises(RequestError, match=rf"prompts\[1\].*{message}"):
        llm.generate([PROMPT, prompt], greedy())
    [result] = llm.generate(PROMPT, greedy())
    assert llm.engine.stats().prompt_tokens - before == len(result.prompt_token_ids)


@pytest.mark.parametrize(
    "messages", [[], "hi", [{"content": "hi"}], [{"role": "user", "content": [{"type": "image"}]}]]
)
def test_bad_messages_are_refused(llm, messages):
    with pytest.raises(RequestError, match="message"):
        llm.chat(messages)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    folder = tiny_checkpoint(tmp_path)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match="tokenizer"):
        LLM(folder)


def test_it_works_inside_an_event_loop_and_from_several_threads(llm):
    async def in_a_notebook():
        return first(llm, greedy())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: first(llm, greedy()), range(4))) == [asyncio.run(in_a_notebook())] * 4


def test_ctrl_c_leaves_nothing_queued(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("core_engine.engine.progress.Progress.add", interrupt)
        llm.generate([PROMPT] * 9, [greedy(max_tokens=1)] + [greedy(max_tokens=240, ignore_eos=True)] * 8)
    first(llm, greedy(max_tokens=1))
    stats = llm.engine.stats()
    assert (stats.running, stats.waiting, stats.blocks_used) == (0, 0, 0)


def test_a_failed_step_fails_its_requests_instead_of_hanging(llama, monkeypatch):
    with LLM(llama) as llm:
        monkeypatch.setattr("core_engine.runner.runner.ModelRunner.launch", lambda *_, **__: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                llm.generate(PROMPT)


def test_del_stops_the_engine(llama):
    before = set(threading.enumerate())
    llm = LLM(llama)
    [thread] = [thread for thread in set(threading.enumerate()) - before if thread.name == "core-engine-steps"]
    del llm
    gc.collect()
    assert not thread.is_alive()


def test_old_vllm_names_are_not_the_cores(llm):
    with pytest.raises(RequestError, match="no argument 'prompt_token_ids'"):
        llm.generate(prompt_token_ids=[[5, 6]], sampling_params=greedy())
    assert not hasattr(llm, "llm_engine")


def test_a_folder_under_home_with_boms_reads_like_a_clean_one(tmp_path, monkeypatch, llm):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tiny_checkpoint(tmp_path / "model")
    for file in (folder / name for name in ("config.json", "generation_config.json", "chat_template.jinja")):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    messages = [{"role": "user", "content": "Hello"}]
    with LLM("~/model") as edited:
        [result], [clean] = edited.chat(messages, greedy()), llm.chat(messages, greedy())
    assert (result.prompt, result.outputs) == (clean.prompt, clean.outputs)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_callers_torch_settings_change_nothing(llama, backend):
    def outputs():
        with LLM(llama, attention_backend=backend, kernel_backend=backend) as llm:
            return first(llm, greedy(logprobs=1))

    expected = outputs()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.inference_mode():
            assert outputs() == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_instead_of_hanging(llm):
    if not (child := os.fork()):
        try:
            llm.generate(PROMPT, use_tqdm=False)
        except EngineError as error:
            os._exit("fork" not in str(error))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_buffers_that_cannot_be_allocated_are_refused(llama):
    with pytest.raises(ConfigError, match="max_num_batched_tokens"):
        LLM(llama, max_num_batched_tokens=10**13)


def test_prompts_that_share_a_grammar_each_follow_it_on_their_own(llm):
    params = [SamplingParams(seed=seed, structured_outputs={"regex": "[a-z]{3}-[0-9]{2}"}) for seed in range(4)]
    texts = [result.outputs[0].text for result in llm.generate([PROMPT] * 4, params)]
    assert texts == [first(llm, own).text for own in params] and len(set(texts)) == 4
