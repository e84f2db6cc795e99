from threading import Lock

import pytest
import torch
from core_engine import ConfigError
from core_engine.model.fallback import model as fallback
from core_engine.plugin import PackedWeight
from core_engine_builtin.reference.kernels import ReferenceKernels

from tests.model.formats import Fields, OwnLayer, quantized_pair
from tests.model.harness import Driver, assert_close, expected_logprobs
from tests.model.ranks import ThreadWorker, parallel_logprobs
from tests.tiny import tiny_checkpoint

UNEVEN = {"vocab_size": 331, "intermediate_size": 102}


@pytest.fixture(autouse=True)
def one_construction_at_a_time(monkeypatch):
    """transformers changes torch's process-wide defaults while it builds a model."""
    lock, build = Lock(), fallback._weightless

    def locked(*args):
        with lock:
            return build(*args)

    monkeypatch.setattr(fallback, "_weightless", locked)


@pytest.mark.parametrize(
    ("model_type", "size", "settings"),
    [
        ("llama", 2, {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", 4, {"tie_word_embeddings": True}),
        ("mixtral", 4, {"sliding_window": 6}),
        ("gpt2", 2, {}),
        ("gemma2", 4, {"sliding_window": 6}),
        ("qwen3_moe", 2, {}),
        ("olmoe", 2, {"num_experts": 4, "num_experts_per_tok": 2}),
    ],
)
@pytest.mark.thinned(2)
def test_ranks_together_match_transformers_dense_and_packed(tmp_path, model_type, size, settings):
    dense = tiny_checkpoint(tmp_path / "dense", model_type, **UNEVEN | settings)
    packed = quantized_pair(dense, scattered=True)
    expected = expected_logprobs(dense)
    assert_close(parallel_logprobs(dense, size), expected)
    assert_close(parallel_logprobs(packed, size, method=Fields), expected)


def test_groups_that_straddle_ranks_keep_the_values_of_one_rank(tmp_path):
    folder = tiny_checkpoint(tmp_path, **UNEVEN)
    options = {"method": Fields, "quantization": "fields", "quantize_head": 4}
    assert_close(parallel_logprobs(folder, 4, **options), Driver(folder, **options).logprobs())


@pytest.mark.parametrize("options", [{}, {"method": Fields, "quantization": "fields"}])
def test_a_rank_keeps_only_its_share(tmp_path, options):
    held = []

    class Counting(ReferenceKernels):
        def prepare_linear(self, *, weight, bias):
            held.append((weight.codes if isinstance(weight, PackedWeight) else weight).untyped_storage().nbytes())
            return super().prepare_linear(weight=weight, bias=bias)

    folder = tiny_checkpoint(tmp_path)
    Driver(folder, kernels=Counting, **options)
    whole = torch.tensor(held)
    held.clear()
    Driver(folder, kernels=Counting, worker=ThreadWorker(1, None, [None] * 2), **options)
    assert held == (whole // 2).tolist()


def test_a_format_with_its_own_layer_is_not_divided(tmp_path):
    packed = quantized_pair(tiny_checkpoint(tmp_path / "dense"))
    with pytest.raises(ConfigError, match="tensor_parallel_size=1"):
        Driver(packed, method=OwnLayer, worker=ThreadWorker(0, None, [None] * 2))
