"""Each family's answer about images is transformers'."""

import pytest
import torch
from core_engine import LLM, ConfigError, RequestError, SamplingParams

from tests.images.families import BOI, EOI, FAMILIES, IMAGE, logprobs, noise

SCORED = SamplingParams(
    temperature=0,
    max_tokens=5,
    ignore_eos=True,
    logprobs=0,
    prompt_logprobs=0,
    logit_bias=dict.fromkeys([*range(16), IMAGE, BOI, EOI], -100),  # transformers would take these for media
)
SMALL = {"max_model_len": 300, "max_num_seqs": 4, "num_gpu_blocks_override": 128}


@pytest.mark.parametrize("name", FAMILIES)
def test_two_images_across_chunks_agree_with_transformers(checkpoint, name):
    tiny, images = checkpoint(name), [noise(70, 41), noise(30, 55, seed=1)]
    text = f"The quick fox\n{tiny.marker} jumps over {tiny.marker}\nthe lazy dog."
    with LLM(tiny.folder, max_num_batched_tokens=19, **SMALL) as llm:
        assert llm.engine.model.architecture != "transformers"
        [result] = llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, SCORED)
        assert llm.engine.stats().images_encoded == 2
    prompt, expected = tiny.expected(text, images, result.outputs[0].token_ids)
    assert result.prompt_token_ids == prompt
    torch.testing.assert_close(logprobs(result), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "gemma4:edge", "mistral3", "idefics3"])
def test_any_shape_of_image_is_answered_or_refused(checkpoint, name):
    """In bfloat16, as checkpoints are published."""
    tiny, answered = checkpoint(name), 0
    with LLM(tiny.folder, dtype="bfloat16", **SMALL) as llm:
        for size in [(1, 1), (3, 3), (50, 1), (1, 50), (3, 40), (3000, 2)]:
            try:
                llm.generate({"prompt": tiny.marker, "multi_modal_data": {"image": noise(*size)}}, SCORED)
                answered += 1
            except RequestError as error:
                assert "more usual shape" in str(error)
    assert answered >= 5


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gemma3", {"do_pan_and_scan": True}, "pan and scan"),
        ("gemma4_unified", {"max_soft_tokens": 140}, "longer than the model's window"),
        ("gemma4:edge", {"max_soft_tokens": 3}, "must be one of"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(checkpoint, name, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(checkpoint(name).folder, mm_processor_kwargs=settings)
