"""The machine's limit, against sums that are small enough to check by eye."""

import json

import pytest
from transformers import Qwen3Config

from benchmarks.compare.limits import Costs, Peaks
from benchmarks.compare.workloads import Workload


def test_a_prompt_pays_for_attention_at_the_best_rate_and_not_for_its_last_layer(tmp_path):
    Qwen3Config(num_hidden_layers=3, num_attention_heads=2, num_key_value_heads=1, head_dim=8).save_pretrained(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"token_embd.weight": ["F16", [16, 100], 3200]}))
    costs = Costs(tmp_path, tmp_path / "model.gguf")

    layers, keys, width = 2, 1 + 2 + 3 + 4, 2 * 8
    seconds = layers * 4 * keys * width / 300
    assert costs.tokens_a_second(Workload(1, 4, 1), Peaks(memory=1, floats=100, int8=600)) == pytest.approx(4 / seconds)
