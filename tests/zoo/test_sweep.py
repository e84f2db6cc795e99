"""The engine against transformers: the families of our own decoder always, and every architecture under `-m slow`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from core_engine import ConfigError
from packaging.version import Version
from transformers.models.mamba2 import modeling_mamba2

from tests.zoo.checkpoints import TUNED, all_cases
from tests.zoo.sweep import CRASHED, MATCHES, OBSCURE, REFUSED, WRONG, check, is_deliberate

FAMILIES = {
    "deepseek_v3": "deepseek_v3",
    "gemma3": "gemma3_text gemma3",
    "gemma4": "gemma4_text gemma4",
    "glm4_moe": "glm4_moe",
    "gpt_oss": "gpt_oss",
    "granite": "granite granitemoe granitemoeshared granitemoehybrid",
    "lfm2": "lfm2 lfm2_moe",
    "llama": "llama smollm3",
    "mistral": "mistral ministral ministral3 mistral3 mixtral",
    "nemotron_h": "nemotron_h",
    "olmo3": "olmo3",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3 qwen3_moe qwen3_vl qwen3_vl_moe",
    "qwen3_5": "qwen3_5_text qwen3_5 qwen3_5_moe_text qwen3_5_moe qwen3_next",
}
FAMILY_OF = {model_type: family for family, model_types in FAMILIES.items() for model_type in model_types.split()}
CASES = sorted({*FAMILY_OF, *(case for case in TUNED if case.partition(":")[0] in FAMILY_OF)})

FEWEST_MATCHING, COUNTED_WITH = 170, Version("5.27")
"""An older transformers has fewer architectures to match."""


@pytest.mark.parametrize("case", CASES)
def test_a_family_matches_transformers_on_our_own_decoder(case, tmp_path):
    if case not in all_cases():
        pytest.skip(f"transformers {transformers.__version__} lacks it")
    result = check(case, tmp_path)
    assert (result["status"], result.get("architecture")) == (MATCHES, FAMILY_OF[case.partition(":")[0]]), result


def test_a_family_that_we_lack_is_recorded_as_running_on_the_fallback(tmp_path):
    result = check("gpt2", tmp_path)
    assert (result["status"], result["architecture"]) == (MATCHES, "transformers")


def test_a_refusal_is_recorded_with_its_cause(tmp_path):
    result = check("bloom", tmp_path)
    assert result["status"] == REFUSED
    assert "needs ALiBi" in result["detail"]


def test_a_refusal_that_hides_an_internal_error_does_not_count_as_clear():
    outer, inner = ConfigError("outer"), ConfigError("inner")
    outer.__cause__ = inner
    assert is_deliberate(outer)
    inner.__cause__ = KeyError("layer")
    assert not is_deliberate(outer)


@pytest.mark.slow
def test_every_architecture_matches_or_is_refused_for_a_stated_cause(tmp_path):
    command = [sys.executable, "-m", "tests.zoo.sweep", "--json", tmp_path / "results.json"]
    subprocess.run(command, cwd=Path(__file__).parents[2])
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(results) == all_cases()
    if not hasattr(modeling_mamba2, "Mamba2RMSNormGated"):  # until then transformers normed all groups as one
        del results["mamba2"]
    assert {case: result for case, result in results.items() if result["status"] in (WRONG, CRASHED, OBSCURE)} == {}
    if Version(transformers.__version__) >= COUNTED_WITH:
        assert sum(result["status"] == MATCHES for result in results.values()) >= FEWEST_MATCHING
