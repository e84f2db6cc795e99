"""Each family on the card, with graphs, against transformers in float32."""

import pytest
from core_engine.testing.architecture.comparison import compare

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
