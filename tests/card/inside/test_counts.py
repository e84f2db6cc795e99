"""What one decoding step of each family costs the host. `-s` prints the figures."""

from collections import defaultdict

import pytest
from core_engine import LLM
from core_engine.registry import discover

from tests.card.state import CARD
from tests.families.conftest import checkpoint  # noqa: F401
from tests.gpu.test_generation import generate, prompts_of
from tests.zoo.checkpoints import LAYERS

FAMILIES = sorted(plugin.name for plugin in discover().of_kind("architecture") if plugin.origin.built_in)
FAMILIES = [name for name in FAMILIES if name not in ("transformers", "bert")]  # an encoder does not decode
SMALL = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 4, "kv_cache_memory_bytes": 2**24}
SAMPLED = {"temperature": 0.8, "top_k": 20, "top_p": 0.9}
STEPS = 2
MOST_LAUNCHES = 16
"""Whatever the number of layers: the inputs, the plans, one replay, the head and the sampler."""
MOST_KERNELS_A_LAYER = defaultdict(lambda: 20, gemma4=25, deepseek_v3=33)


def per_step(llm, sequences, **settings):
    """A longer run less a shorter, so that the prompt drops out."""
    totals = []
    for tokens in (2, 2 + STEPS):
        before = CARD.counts.copy()
        generate(llm, prompts_of(1) * sequences, tokens, logprobs=None, **settings)
        totals.append(CARD.counts - before)
    return {name: (totals[1][name] - totals[0][name]) / STEPS for name in ("launches", "kernels", "waits")}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoding_step_is_a_replay_a_few_launches_and_one_wait(checkpoint, without_arithmetic, family):  # noqa: F811
    case = discover().descriptor("architecture", family).model_types[0]
    with LLM(checkpoint(case)[0], dtype="float16", generation_config="vllm", **SMALL) as llm:
        assert llm.engine.model.architecture == family
        greedy, sampled = per_step(llm, 1), per_step(llm, 2, **SAMPLED)
    print(f"\n{family}: one greedy sequence {greedy}, two sampled {sampled}")
    for step in (greedy, sampled):
        assert step["waits"] == 1
        assert step["launches"] <= MOST_LAUNCHES
        assert LAYERS < step["kernels"] - step["launches"] <= MOST_KERNELS_A_LAYER[family] * LAYERS
