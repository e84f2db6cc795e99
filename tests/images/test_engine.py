"""Images go through the scheduler and the caches as text does."""

import json
import shutil
import threading
from dataclasses import replace

import pytest
import torch
from core_engine import LLM, ConfigError, RequestError
from core_engine.engine.images.pictures import Picture
from core_engine.engine.scheduling import images as scheduling
from core_engine.model.tower import Tower
from core_engine_builtin.cpu.worker import CpuWorker
from safetensors.torch import load_file, save_file

from tests.engine.faults import fail_step
from tests.images.families import logprobs, noise, saved
from tests.images.test_families import SCORED, SMALL
from tests.images.test_pictures import png_that_claims
from tests.tiny import always_guessing, tiny_checkpoint

GREEDY = replace(SCORED, prompt_logprobs=None, max_tokens=8)
UNLIKE = ["qwen3_vl", "qwen3_5", "gemma3"]


def about(image, question="What is this?", marker="<image>", **more):
    return {"prompt": f"Hello {marker} {question}", "multi_modal_data": {"image": image}, **more}


def bits(result):
    [output] = result.outputs
    return [(token, row[token].logprob) for token, row in zip(output.token_ids, output.logprobs, strict=True)]


@pytest.fixture(scope="module")
def llm(checkpoint):
    limits = {"limit_mm_per_prompt": {"image": 6}, "max_image_pixels": 10_000}
    with LLM(checkpoint("qwen3_vl").folder, **SMALL, **limits) as llm:
        yield llm


def encodings(llm, *prompts, params=GREEDY):
    before = llm.engine.stats().images_encoded
    results = llm.generate(prompts, params)
    return llm.engine.stats().images_encoded - before, *results


@pytest.mark.parametrize("name", UNLIKE)
def test_the_same_bits_in_any_batch_chunk_or_cache(checkpoint, name, monkeypatch):
    tiny = checkpoint(name)
    prompts = [about(noise(40 + 8 * (i % 3), 48, i % 3), "one two " * i, tiny.marker) for i in range(5)]
    prompts.append("The quick brown fox jumps over the lazy dog.")
    params = replace(GREEDY, max_tokens=30)
    with LLM(tiny.folder, **SMALL, enable_prefix_caching=False) as llm:
        alone = [bits(llm.generate(prompt, params)[0]) for prompt in prompts]
    with LLM(tiny.folder, **SMALL, language_model_only=True) as llm:
        assert bits(llm.generate(prompts[-1], params)[0]) == alone[-1]
    monkeypatch.setattr(scheduling, "HELD_NUMBERS", 1)
    tight = {"max_num_batched_tokens": 13, "block_size": 16, "mm_processor_cache_gb": 0, **always_guessing(2)}
    blocks = {"gemma3": 18, "qwen3_vl": 10, "qwen3_5": 10}[name]
    with LLM(tiny.folder, max_model_len=112, max_num_seqs=4, num_gpu_blocks_override=blocks, **tight) as llm:
        for _ in range(2):
            assert list(map(bits, llm.generate(prompts, params))) == alone
        stats = llm.engine.stats()
    assert stats.images_encoded > 3 and (stats.preemptions or name == "qwen3_5")


def test_a_restarted_worker_encodes_its_images_again(llm, monkeypatch):
    prompt = about(noise(64, 64, 77))
    _, expected = encodings(llm, prompt)
    fail_step(monkeypatch, 2)
    count, result = encodings(llm, prompt)
    assert count == 1 and bits(result) == bits(expected)


def test_an_image_is_encoded_once_wherever_it_stands(llm):
    image = saved(noise(64, 64, 10))
    count, first, same = encodings(llm, about(image), about(image))
    assert count == 1 and bits(first) == bits(same)
    count, second = encodings(llm, about(image, "And how are you?"))
    assert count == 0 and second.num_cached_tokens >= 64
    count, moved = encodings(llm, about(image) | {"prompt": "Once upon a time <image>"})
    assert count == 0 and moved.num_cached_tokens == 0


def test_another_image_or_salt_shares_nothing(llm):
    _, first = encodings(llm, about(noise(64, 64, 11)))
    count, other = encodings(llm, about(noise(64, 64, 12)))
    assert (count, other.num_cached_tokens) == (1, 0)
    assert other.prompt_token_ids == first.prompt_token_ids and bits(other) != bits(first)
    count, salted = encodings(llm, about(noise(64, 64, 11), cache_salt="other"))
    assert (count, salted.num_cached_tokens) == (1, 0)
    _, bare = encodings(llm, {"prompt_token_ids": first.prompt_token_ids})
    assert bare.num_cached_tokens == 0


def test_samples_and_beams_see_the_image(llm):
    prompt = about(noise(48, 32, 13))
    [single] = llm.generate(prompt, GREEDY)
    [forked] = llm.generate(prompt, replace(GREEDY, n=2, temperature=1.0, top_k=1))
    [beam] = llm.generate(prompt, replace(GREEDY, use_beam_search=True, best_of=1))
    assert [one.token_ids for one in (*forked.outputs, *beam.outputs)] == [single.outputs[0].token_ids] * 3


def test_token_ids_may_hold_the_marker_or_the_rows(llm):
    prompt = about(noise(48, 32, 14))
    [expected] = llm.generate(prompt, GREEDY)
    for ids in (llm.get_tokenizer().encode(prompt["prompt"]), expected.prompt_token_ids):
        [result] = llm.generate({"prompt_token_ids": ids, "multi_modal_data": prompt["multi_modal_data"]}, GREEDY)
        assert (result.prompt_token_ids, bits(result)) == (expected.prompt_token_ids, bits(expected))


def test_truncation_may_cut_text_but_no_image(llm):
    prompt = about(noise(32, 32))
    length = len(llm.generate(prompt, GREEDY)[0].prompt_token_ids)
    assert len(llm.generate(prompt, replace(GREEDY, truncate_prompt_tokens=length - 1))[0].prompt_token_ids) < length
    with pytest.raises(RequestError, match="truncate_prompt_tokens"):
        llm.generate(prompt, replace(GREEDY, truncate_prompt_tokens=length - 12))


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (about(noise(8, 8), marker=""), "0 of <image> for 1 images"),
        (about(noise(8, 8), marker="<image><image>"), "2 of <image> for 1 images"),
        (about([noise(8, 8), b"?"], marker="<image>" * 2), "image 2: it is none of"),
        (about(noise(1000, 1)), "cannot take its 1000 x 1 pixels"),
        (about([noise(64, 64, seed) for seed in range(5)], marker="<image>" * 5), "max_model_len is 300"),
        ({"prompt": "a", "multi_modal_data": {"video": [1]}}, "only 'image'"),
        ({"prompt": "a", "multi_modal_data": noise(8, 8)}, "must be like"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(llm, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate(prompt, GREEDY)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([png_that_claims(8, 8)] * 7, "7 images, and the limit is 6"),
        ([saved(noise(8, 8)), png_that_claims(101, 100)], "image 2: it has 101 x 100 pixels"),
        ([png_that_claims(100, 100)] * 5, "50,000 pixels together"),
    ],
)
def test_limits_are_checked_before_anything_is_decoded(llm, images, cause, monkeypatch):
    monkeypatch.delattr(Picture, "pixels")
    with pytest.raises(RequestError, match=cause):
        llm.generate(about(images, marker="<image>" * len(images)), GREEDY)


def test_a_failing_tower_ends_only_its_request(llm, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    prompts = [about(noise(64, 64, 15)), "The capital of France"]
    with monkeypatch.context() as patched, pytest.raises(RequestError, match=r"image 1: .*no room") as failure:
        patched.setattr(Tower, "encode", run_out_of_memory)
        llm.generate(prompts, GREEDY)
    count, again, text = encodings(llm, *prompts)
    assert (count, again.num_cached_tokens) == (1, 0)
    assert bits(failure.value.results[1]) == bits(text)


def test_an_image_that_left_the_cache_is_read_again_beside_the_steps_and_fails_alone(checkpoint, monkeypatch):
    image, text_is_done, threads = about(saved(noise(64, 64, 16))), threading.Event(), []
    real = Picture.pixels

    def pixels(picture):
        threads.append(threading.current_thread().name)
        if len(threads) == 2:
            assert text_is_done.wait(60)
            raise MemoryError
        return real(picture)

    def note_the_end(ids, logits):
        if len(ids) == GREEDY.max_tokens - 1:
            text_is_done.set()
        return logits

    monkeypatch.setattr(Picture, "pixels", pixels)
    with LLM(checkpoint("qwen3_vl").folder, **SMALL, mm_processor_cache_gb=0) as llm:
        with pytest.raises(RequestError, match=r"read again \(MemoryError") as failure:
            llm.generate([image, "Hello"], [GREEDY, replace(GREEDY, logits_processors=[note_the_end])])
        assert failure.value.results[1].finished and encodings(llm, image)[0] == 1
        assert not llm.engine.stats().replicas[0].restarts and not llm.engine.stats().blocks_used
    assert [name.startswith("core-engine-images") for name in threads] == [False, True, False, True]


def test_a_device_that_measures_its_memory_runs_the_tower(checkpoint, monkeypatch):
    patches, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *args: patches.append(len(args[1]["pixel_values"])) or encode(*args))
    monkeypatch.setattr(CpuWorker, "cache_budget", lambda _, worst_case: worst_case() or 2**24)
    LLM(checkpoint("qwen3_vl").folder, **SMALL).close()
    assert patches == [16 * 16]


def test_the_processors_settings_can_be_replaced(checkpoint):
    folder = checkpoint("qwen3_vl").folder
    with LLM(folder, **SMALL, mm_processor_kwargs={"max_pixels": 32 * 32}) as llm:
        [result] = llm.generate(about(noise(64, 64)), GREEDY)
        assert result.prompt_token_ids.count(llm.engine.model.spec.vision.token_id) == 16
    with pytest.raises(ConfigError, match="'max_pixel'"):
        LLM(folder, mm_processor_kwargs={"max_pixel": 1})


def test_a_model_without_vision_says_why(checkpoint, tmp_path, monkeypatch):
    def refusal(folder, **options):
        with LLM(folder, **SMALL, **options) as llm, pytest.raises(RequestError, match="an image was given") as error:
            llm.generate(about(noise(8, 8)))
        return str(error.value)

    folder = checkpoint("mistral3").folder
    assert "reads only text" in refusal(tiny_checkpoint(tmp_path / "text"))
    assert "language_model_only" in refusal(folder, limit_mm_per_prompt={"image": 0})
    assert "--model-impl auto" in refusal(folder, model_impl="transformers")
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("preprocessor*"))
    assert "preprocessor_config.json" in refusal(bare)
    monkeypatch.setattr("core_engine.registry.vision.find_spec", lambda name: None)
    assert "extra `images`" in refusal(folder)


def test_a_checkpoint_without_its_tower_names_the_remedy(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_vl").folder, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: one for name, one in tensors.items() if "visual" not in name}, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"(?s)vision tower.*--language-model-only"):
        LLM(folder, **SMALL)


def test_settings_may_be_nested_in_processor_config(checkpoint, tmp_path, llm):
    folder = shutil.copytree(checkpoint("qwen3_vl").folder, tmp_path / "model")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    with LLM(folder, **SMALL) as nested:
        assert bits(*nested.generate(about(noise(70, 70)), GREEDY)) == bits(*llm.generate(about(noise(70, 70)), GREEDY))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4:large"])
def test_two_ranks_agree_with_transformers(checkpoint, name):
    tiny, prompt = checkpoint(name), about([noise(70, 41)])
    with LLM(tiny.folder, tensor_parallel_size=2, max_num_batched_tokens=19, **SMALL) as llm:
        [result] = llm.generate(prompt, SCORED)
    _, expected = tiny.expected(prompt["prompt"], [noise(70, 41)], result.outputs[0].token_ids)
    torch.testing.assert_close(logprobs(result), expected, atol=1e-3, rtol=0)
