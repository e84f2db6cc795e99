"""Each family on the card, with graphs, against transformers in float32."""

import pytest
import torch
from core_engine import LLM
from core_engine.testing.architecture import encoders
from core_engine.testing.architecture.comparison import compare

from tests.pooling.checkpoints import texts, tiny_model
from tests.zoo.checkpoints import all_cases, build

CASES = """
    deepseek_v3 gemma3_text gemma4_text gemma4_text:moe glm4_moe gpt_oss granitemoehybrid lfm2_moe llama ministral3
    nemotron_h olmo3 phi3:longrope qwen2 qwen3_moe qwen3_5_text qwen3_next gpt2 qwen2_moe
""".split()  # noqa: SIM905


@pytest.mark.parametrize("case", CASES)
def test_a_family_matches_transformers(device, tmp_path, case):
    if case not in all_cases():
        pytest.skip("this release of transformers lacks the architecture")
    comparison = compare(
        build(case, tmp_path), tmp_path, device=device, attention_backend="triton", kernel_backend="triton"
    )
    assert comparison.matches, str(comparison)


def test_an_encoder_classifies_and_embeds_as_transformers_does(device, tmp_path):
    options = {"device": device, "attention_backend": "triton", "kernel_backend": "triton", "max_num_seqs": 4}
    encoders.agrees(
        "bert",
        {"num_hidden_layers": 1},
        tmp_path / "classifier",
        max_model_len=96,
        max_num_batched_tokens=16,
        **options,
    )
    model = tiny_model(tmp_path / "embedder", "roberta", num_hidden_layers=1)
    with LLM(tmp_path / "embedder", max_num_batched_tokens=16, kv_cache_memory_bytes=2**22, **options) as llm:
        for result in llm.embed(texts(3)):
            mean = model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
            torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm(), atol=1e-3, rtol=0)
