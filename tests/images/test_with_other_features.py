"""Images together with adapters, new weights, sleep, pooling and asyncio."""

import asyncio
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from core_engine import LLM, AsyncLLM, LoRARequest
from core_engine.engine.images import reader
from core_engine.engine.images.pictures import Picture
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.images.families import logprobs, noise, saved
from tests.images.test_engine import GREEDY, about, bits, encodings
from tests.images.test_families import SCORED, SMALL


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_an_adapter_sees_an_image_as_in_peft_and_shares_its_encoding_but_no_block(checkpoint, name, tmp_path):
    tiny, image = checkpoint(name), noise(48, 40)
    config = LoraConfig(target_modules=r".*language_model.*\.(._proj|down_proj)", r=4, init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        (adapted := get_peft_model(deepcopy(tiny.model), config).eval()).save_pretrained(tmp_path)
    prompt, request = about(image, marker=tiny.marker), LoRARequest("a", 1, tmp_path)
    with LLM(tiny.folder, enable_lora=True, max_num_batched_tokens=19, **SMALL) as llm:
        [plain] = llm.generate(prompt, GREEDY)
        [first] = llm.generate(prompt, GREEDY, lora_request=request)
        beside, scored = llm.generate([prompt] * 2, [GREEDY, SCORED], lora_request=[None, request])
        assert (first.num_cached_tokens, llm.engine.stats().images_encoded) == (0, 1)
    assert bits(first) != bits(plain) == bits(beside)
    _, expected = replace(tiny, model=adapted).expected(prompt["prompt"], [image], scored.outputs[0].token_ids)
    torch.testing.assert_close(logprobs(scored), expected, atol=1e-3, rtol=0)


def test_an_image_is_encoded_again_after_sleep_and_by_a_new_tower(checkpoint, tmp_path):
    old, prompt = checkpoint("qwen3_vl").folder, about(noise(48, 40))
    tensors = load_file(old / "model.safetensors")
    tower = {name: tensor * 1.5 for name, tensor in tensors.items() if "visual" in name}
    save_file(tensors | tower, shutil.copytree(old, tmp_path / "new") / "model.safetensors")
    with LLM(old, enable_sleep_mode=True, **SMALL) as llm:
        _, before = encodings(llm, prompt)
        llm.sleep()
        llm.wake_up()
        count, woken = encodings(llm, prompt)
        assert (count, bits(woken)) == (1, bits(before))
        llm.load_weights(tower)
        _, after = encodings(llm, prompt)
    with LLM(tmp_path / "new", **SMALL) as llm:
        assert bits(before) != bits(after) == bits(*llm.generate(prompt, GREEDY))


def test_a_pooling_model_needs_no_tower(checkpoint, tmp_path):
    tiny = checkpoint("gemma3")
    path = shutil.copytree(tiny.folder, tmp_path / "model") / "model.safetensors"
    save_file({name: one.clone() for name, one in load_file(path).items() if "vision_tower" not in name}, path)
    with LLM(path.parent, pooler_config={"pooling_type": "MEAN", "normalize": False}, **SMALL) as llm:
        [result] = llm.embed("The quick brown fox")
    with torch.no_grad():
        states = tiny.model.model(input_ids=torch.tensor([result.prompt_token_ids])).last_hidden_state[0]
    torch.testing.assert_close(torch.tensor(result.outputs.embedding), states.mean(0), atol=1e-3, rtol=0)


def test_images_are_decoded_off_the_event_loop_and_only_a_few_at_once(checkpoint, monkeypatch):
    threads, at_once, inside, pixels = set(), [], [], Picture.pixels
    crowded = threading.Event()

    def watched(picture):
        threads.add(threading.current_thread())
        inside.append(picture)
        at_once.append(len(inside))
        if len(inside) > reader.DECODED_AT_ONCE:
            crowded.set()
        crowded.wait(0.1)  # time for others to come in, if they may
        inside.remove(picture)
        return pixels(picture)

    async def ask(llm, seed):
        return [output async for output in llm.generate(about(saved(noise(16, 16, seed))), GREEDY)]

    async def ask_all(llm, count):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(count))
        await asyncio.gather(*(ask(llm, seed) for seed in range(count)))

    monkeypatch.setattr(Picture, "pixels", watched)
    with AsyncLLM(checkpoint("qwen3_vl").folder, **SMALL) as llm:
        asyncio.run(ask_all(llm, 2 * reader.DECODED_AT_ONCE))
    assert threading.current_thread() not in threads and max(at_once) <= reader.DECODED_AT_ONCE
