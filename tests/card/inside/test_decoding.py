import pytest
from core_engine import LLM

from tests.families.conftest import checkpoint  # noqa: F401
from tests.gpu.test_generation import assert_the_reference_agrees, generate, prompts_of


@pytest.mark.parametrize("case", ["mistral", "granitemoehybrid"])
def test_padded_graphs_in_float16_agree_with_reference(checkpoint, case):  # noqa: F811
    """Three sequences replay the graph of four, with the next step launched ahead."""
    folder, _ = checkpoint(case)
    small = {"max_model_len": 32, "max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_memory_bytes": 2**24}
    with LLM(folder, device="cuda", dtype="float16", **small) as llm:
        results = generate(llm, prompts_of(1, 2, 3), 3)
    assert_the_reference_agrees(folder, results)
