"""What callers of embed, score and classify can rely on."""

import asyncio
import pickle
import random
import shutil

import pytest
import torch
from core_engine import LLM, AsyncLLM, EngineError, PoolingParams, RequestError
from safetensors.torch import load_file, save_file

from tests.pooling.checkpoints import LENGTH, letter_tokenizer, texts, tiny_model, write_modules
from tests.tiny import tiny_checkpoint

TEXTS = texts(40, longest=60)
STATED = 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("embedder"))
    modules = ("Pooling", {"pooling_mode": ["mean", "max"]}), ("Normalize", None)
    write_modules(folder, *modules, transformer={"max_seq_length": STATED}, prompts={"query": "Q "})
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as llm:
        yield llm


def vectors(results):
    return [result.outputs.embedding for result in results]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_a_result_has_the_same_bits_in_any_batch(tmp_path, model_type, dtype):
    tiny_model(tmp_path, model_type, labels=3)
    order = random.Random(0).sample(range(len(TEXTS)), len(TEXTS))
    tight = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 7, "enforce_eager": True}
    for options, run in (({"convert": "embed"}, LLM.embed), ({}, LLM.classify)):
        with LLM(tmp_path, dtype=dtype, **options) as roomy, LLM(tmp_path, dtype=dtype, **options, **tight) as small:
            alone = [run(roomy, text)[0].outputs for text in TEXTS]
            assert [result.outputs for result in run(roomy, TEXTS)] == alone
            assert [result.outputs for result in run(small, [TEXTS[i] for i in order])] == [alone[i] for i in order]
            assert small.engine.stats().blocks_used == 0


def test_the_length_is_the_checkpoints_and_longer_text_is_cut_only_when_asked(llm, folder):
    assert llm.max_model_len == STATED
    with pytest.raises(RequestError, match=r"inputs\[1\].*82 tokens.*is 64.*truncate_prompt_tokens"):
        llm.embed(["a", "ab" * 40])
    with pytest.raises(RequestError, match="characters"):
        llm.embed("ab " * 100_000)
    for keep, length in (-1, STATED), (10, 10):
        [cut] = llm.embed("ab" * 40, truncate_prompt_tokens=keep)
        assert cut.prompt_token_ids == letter_tokenizer()("ab" * 40, truncation=True, max_length=length).input_ids
    with LLM(folder, max_model_len=LENGTH) as longer:
        assert len(longer.embed("ab" * 47)[0].prompt_token_ids) == LENGTH


def test_dimensions_are_cut_before_normalizing(llm):
    each = [PoolingParams(normalize=False), PoolingParams(dimensions=5)]
    raw, cut = map(torch.tensor, vectors(llm.embed(["abc", "abc"], pooling_params=each)))
    assert len(raw) == 128 and abs(raw.norm() - 1) > 0.1
    torch.testing.assert_close(cut, raw[:5] / raw[:5].norm())


def test_token_ids_empty_texts_and_empty_batches_are_taken(llm):
    text, empty = llm.embed(["abc", ""])
    assert vectors(llm.embed({"prompt_token_ids": text.prompt_token_ids})) == vectors([text])
    assert empty.prompt_token_ids == [2, 3] and llm.embed([]) == [] == llm.score("a", [])
    assert pickle.loads(pickle.dumps(text)) == text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate("a"), "does not generate text; use embed"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "does not generate text"),
        (lambda llm: llm.classify("a"), "embedding model"),
        (lambda llm: llm.embed([3]), "a prompt is a string"),
        (lambda llm: llm.embed("\ud800"), "not valid Unicode"),
        (lambda llm: llm.embed({"prompt_token_ids": []}), "empty"),
        (lambda llm: llm.embed({"prompt_token_ids": [10**6]}), "an id"),
        (lambda llm: llm.embed({"prompt_token_ids": [5], "token_type_ids": [2]}), "token_type_ids"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=129)), "from 1 to 128"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(prompt_name="x")), "it has query"),
        (lambda llm: llm.embed({"prompt_token_ids": [5]}, pooling_params=PoolingParams(prompt_name="query")), "get no"),
        (lambda llm: llm.embed("a", pooling_params=[None, None]), "1 inputs and 2"),
        (lambda llm: llm.embed("abc", truncate_prompt_tokens=2), "leave room"),
        (lambda llm: llm.embed("abc", truncate_prompt_tokens=65), "max_model_len of 64"),
        (lambda llm: llm.score(["a", "b"], ["a", "b", "c"]), "2 queries and 3 documents"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(llm, call, cause):
    with pytest.raises(RequestError, match=cause):
        call(llm)


def test_a_generator_says_how_to_embed_with_it(tmp_path):
    with LLM(tiny_checkpoint(tmp_path)) as llm, pytest.raises(RequestError, match='runner="pooling"'):
        llm.embed("a")


def test_numbers_that_are_not_finite_fail_their_text_alone(tmp_path):
    tiny_model(tmp_path)
    with LLM(tmp_path) as sound:
        expected = vectors(sound.embed(["abc", "de"]))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][letter_tokenizer().convert_tokens_to_ids("z")] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with LLM(tmp_path) as damaged, pytest.raises(EngineError, match=r"prompts\[1\].*not finite") as failure:
        damaged.embed(["abc", "z", "de"])
    first, failed, last = failure.value.results
    assert failed is None and vectors([first, last]) == expected


def test_a_dense_module_wakes_to_the_same_bits_without_the_checkpoint(tmp_path):
    tiny_model(folder := tmp_path / "model")
    write_modules(folder, ("Pooling", {"pooling_mode": "mean"}), ("Dense", {"out_features": 8, "bias": False}))
    save_file({"linear.weight": torch.eye(8, 64)}, folder / "2_Dense/model.safetensors")
    with LLM(folder, enable_sleep_mode=True) as llm:
        before = vectors(llm.embed("abc"))
        llm.sleep()
        shutil.rmtree(folder)
        llm.wake_up()
        assert vectors(llm.embed("abc")) == before


def test_coroutines_get_the_same_bits(llm, folder):
    async def run(other):
        return await asyncio.gather(*(other.embed(text) for text in TEXTS), other.score("a", TEXTS))

    with AsyncLLM(folder) as other:
        *each, scores = asyncio.run(run(other))
    assert [one for results in each for one in vectors(results)] == vectors(llm.embed(TEXTS))
    assert [one.outputs for one in scores] == [one.outputs for one in llm.score("a", TEXTS)]
