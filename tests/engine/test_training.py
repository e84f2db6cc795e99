"""What a training loop does to an engine."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from core_engine import LLM, ConfigError, RequestError, SamplingParams
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.adapters.made import PROMPT, SMALL, adapter, answered
from tests.tiny import tiny_checkpoint

NORM = "model.norm.weight"


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def answer_of(folder, **options):
    with LLM(folder, **SMALL | options) as llm:
        return answered(llm, None)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"tensor_parallel_size": 2}),
        ("llama", {"quantization": "bitsandbytes"}),
        ("llama", {"model_impl": "transformers"}),
        ("mixtral", {}),
    ],
    ids=str,
)
@pytest.mark.thinned(2)
def test_new_weights_give_the_bits_of_their_own_checkpoint_and_use_no_old_block(tmp_path, model_type, options):
    old, new = (tiny_checkpoint(tmp_path / str(seed), model_type, seed=seed) for seed in range(2))
    with LLM(old, **SMALL | options) as llm:
        before = answered(llm, None)
        llm.load_weights(iter(tensors_of(new).items()))
        after = answered(llm, None)
    assert before != after == answer_of(new, **options)


def test_updates_of_some_tensors_add_up(tmp_path):
    old, new = tiny_checkpoint(tmp_path / "old"), tensors_of(tiny_checkpoint(tmp_path / "new", seed=1))
    first, second = ({name: new[name] for name in new if part in name} for part in (".0.", "mlp"))
    with LLM(old, **SMALL) as llm:
        for update in first, second, first:
            llm.load_weights(update)
        found = answered(llm, None)
    save_file(tensors_of(old) | first | second, tmp_path / "new/model.safetensors")
    assert found == answer_of(tmp_path / "new")


@pytest.mark.parametrize("stored_twice", [False, True])
@pytest.mark.parametrize("listing", ["named_parameters", "state_dict"])
@pytest.mark.thinned(3)
def test_a_tied_head_follows_the_embedding(tmp_path, stored_twice, listing):
    old, new = (tiny_checkpoint(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in range(2))
    if stored_twice:
        head = {"lm_head.weight": tensors_of(old)["model.embed_tokens.weight"]}
        save_file(tensors_of(old) | head, old / "model.safetensors")
    with LLM(old, **SMALL) as llm:
        llm.load_weights(getattr(AutoModelForCausalLM.from_pretrained(new), listing)())
        assert answered(llm, None) == answer_of(new)


def test_a_tied_head_that_differs_from_the_embedding_is_refused(tmp_path):
    embedding = tensors_of(tiny_checkpoint(tmp_path, tie_word_embeddings=True))["model.embed_tokens.weight"]
    with LLM(tmp_path, **SMALL) as llm:
        before = answered(llm, None)
        for others in {}, {"model.embed_tokens.weight": embedding * 3}:
            with pytest.raises(ConfigError, match="tied to the embedding"):
                llm.load_weights({"lm_head.weight": embedding * 2} | others)
        llm.load_weights({"lm_head.weight": embedding})
        assert answered(llm, None) == before


def test_a_refused_update_changes_nothing(tmp_path):
    with LLM(tiny_checkpoint(tmp_path), **SMALL) as llm:
        before, good = answered(llm, None), (NORM, torch.zeros(64))
        with pytest.raises(ConfigError, match=r"no tensor model\.nrom\.weight"):
            llm.load_weights([good, ("model.nrom.weight", torch.ones(64))])
        with pytest.raises(ConfigError, match=r"shape \[3, 64\], and the model needs \[320, 64\]"):
            llm.load_weights([good, ("lm_head.weight", torch.ones(3, 64))])
        with pytest.raises(ConfigError, match=r"shape \[0\]"):  # as ZeRO leaves a parameter that it has not gathered
            llm.load_weights([good, ("lm_head.weight", torch.empty(0))])
        for dtype in torch.int8, torch.float8_e4m3fn:
            with pytest.raises(ConfigError, match=f"the type {dtype}"):
                llm.load_weights([good, ("lm_head.weight", torch.ones(320, 64).to(dtype))])
        [(tokens, logprob, cached)] = answered(llm, None)
        assert cached and [(tokens, logprob, 0)] == before
        llm.load_weights({"lm_head.weight": tensors_of(tmp_path)["lm_head.weight"]})
        assert answered(llm, None) == before
        tiny_checkpoint(tmp_path, seed=1)
        with pytest.raises(ConfigError, match="changed since they were loaded"):
            llm.load_weights([good])
        assert answered(llm, None) == [(tokens, logprob, cached)]
        llm.load_weights(tensors_of(tmp_path))
        assert answered(llm, None) == answer_of(tmp_path)


def test_what_a_trainer_gives_by_mistake_is_refused_with_the_remedy(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path))
    with LLM(tmp_path, **SMALL) as llm:
        llm.load_weights(used := model.named_parameters())
        before = answered(llm, None)[0][:2]
        for given, remedy in (
            (used, "read only once"),
            (model, r"named_parameters\(\).*got a LlamaForCausalLM"),
            (str(tmp_path), "got a str"),
            (model.parameters(), "a Parameter in place of a pair"),
            ({NORM: torch.ones(64).numpy()}, f"a ndarray for '{NORM}'"),
            ({NORM: torch.ones(64, device="meta")}, "gather it"),
            (torch.nn.DataParallel(model).state_dict(), r"its \.module"),
            (get_peft_model(model, LoraConfig()).named_parameters(), "lora_request"),
        ):
            with pytest.raises((RequestError, ConfigError), match=remedy):
                llm.load_weights(given)
        assert answered(llm, None)[0][:2] == before


def test_a_compiled_models_names_are_read_as_in_a_checkpoint(tmp_path):
    old, new = (tiny_checkpoint(tmp_path / str(seed), seed=seed) for seed in range(2))
    with LLM(old, **SMALL) as llm:
        llm.load_weights({f"_orig_mod.{name}": tensor for name, tensor in tensors_of(new).items()})
        assert answered(llm, None) == answer_of(new)


def test_no_request_sees_two_sets_of_weights(tmp_path):
    folders = [tiny_checkpoint(tmp_path / str(seed), seed=seed) for seed in range(2)]
    with LLM(folders[0], **SMALL) as llm, ThreadPoolExecutor(3) as pool:
        expected, done = [], threading.Event()
        for folder in folders:
            llm.load_weights(tensors_of(folder))
            expected.append(answered(llm, None, max_tokens=40)[0][:2])

        def ask():
            found = []
            while not found or not done.is_set():
                found.append(answered(llm, None, max_tokens=40)[0][:2])
            return found

        askers = [pool.submit(ask) for _ in range(3)]
        for folder in folders * 3:
            llm.load_weights(tensors_of(folder))
        done.set()
        assert all(answer in expected for asker in askers for answer in asker.result())


def test_sleep_frees_the_memory_and_wakes_to_the_same_bits_without_the_checkpoint(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", hidden_size=512, intermediate_size=8192)
    (request, _), size = adapter(base, tmp_path / "lora"), (base / "model.safetensors").stat().st_size
    with LLM(base, enable_sleep_mode=True, enable_lora=True, **SMALL) as llm:
        llm.load_weights({NORM: torch.rand(512)})
        before, awake = answered(llm, None, request), psutil.Process().memory_info().rss
        llm.sleep(level=2)
        assert awake - psutil.Process().memory_info().rss > 0.9 * size
        shutil.rmtree(base)
        llm.wake_up(tags=["weights"])
        assert llm.is_sleeping()
        with pytest.raises(RequestError, match="wake_up"):
            answered(llm, None)
        llm.wake_up(tags=["kv_cache"])
        assert answered(llm, None, request) == before


def test_after_a_reset_the_prompt_is_computed_again(tmp_path):
    with LLM(tiny_checkpoint(tmp_path), **SMALL) as llm:
        first, second = answered(llm, None), answered(llm, None)
        assert llm.reset_prefix_cache()
        assert answered(llm, None) == first != second
        with pytest.raises(ConfigError, match="enable_sleep_mode"):
            llm.sleep()


def test_processed_logprobs_are_those_of_the_distribution_that_was_drawn_from(tmp_path):
    folder, ids = tiny_checkpoint(tmp_path), torch.tensor([PROMPT])
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[:, -1].detach()
    logits[0, 5] += 6
    for warp in (lambda _, row: row / 0.7), MinPLogitsWarper(0.01), TopKLogitsWarper(30), TopPLogitsWarper(0.9):
        logits = warp(ids, logits)
    params = SamplingParams(
        temperature=0.7, min_p=0.01, top_k=30, top_p=0.9, logit_bias={5: 6}, logprobs=40, max_tokens=1
    )
    with LLM(folder, logprobs_mode="processed_logprobs", **SMALL) as llm:
        [found] = llm.generate({"prompt_token_ids": PROMPT}, params, False)[0].outputs[0].logprobs
    assert [entry.logprob for entry in found.values()] == pytest.approx(
        logits[0].log_softmax(0)[list(found)].tolist(), abs=1e-3
    )
    assert 1 < logits.isfinite().sum() < 30
