"""Embedding tables and stacks of experts that a quantization method hands over packed."""

import shutil

import pytest
import torch
from core_engine import ConfigError
from core_engine.model.matrix import round_to_nearest
from core_engine.plugin import PackedWeight, features
from core_engine_builtin.reference.kernels import ReferenceKernels

from tests.families.test_features import PROMPT, logprobs_of
from tests.model.formats import FIELDS, Fields
from tests.model.harness import Driver, assert_close, edit_json, edit_tensors
from tests.model.ranks import parallel_logprobs

EVERY_FORM = frozenset(features.PACKED_FORMS)


class Everywhere(Fields):
    def read_embedding(self, *, layer):
        return self.read(layer=layer)

    def read_expert(self, *, layer):
        return self.read(layer=layer)


def packed_copy(checkpoint, case, tmp_path):
    """With its tables and stacks packed, and the logprobs that transformers gives with the same values."""
    folder, model = checkpoint(case)
    dense, packed = shutil.copytree(folder, tmp_path / "dense"), {}

    def round_in_place(tensors):
        for name, tensor in tensors.items():
            is_stack = tensor.ndim == 3 and "conv" not in name
            if is_stack or "embed_tokens" in name:
                matrices = (tensor.mT if case == "gpt_oss" else tensor) if is_stack else [tensor]
                weights = [round_to_nearest(matrix, 4) for matrix in matrices]
                for matrix, weight in zip(matrices, weights, strict=True):
                    matrix.copy_(weight.dequantize())
                stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
                stacks = {stem + field: torch.stack([getattr(one, field) for one in weights]) for field in FIELDS}
                packed[name] = stacks if is_stack else {part: stack[0] for part, stack in stacks.items()}

    def pack(tensors):
        for name, parts in packed.items():
            del tensors[name]
            tensors.update(parts)

    edit_tensors(dense, round_in_place)
    copy = shutil.copytree(dense, tmp_path / "packed")
    edit_tensors(copy, pack)
    edit_json(copy / "config.json", quantization_config={"quant_method": "fields"})
    return copy, logprobs_of(type(model).from_pretrained(dense, attn_implementation="eager"))


@pytest.mark.parametrize("case", ["gpt_oss", "granitemoe", "gemma4_text", "gemma4_text:moe"])
def test_they_match_transformers_on_one_rank_and_on_two(checkpoint, case, tmp_path):
    packed, expected = packed_copy(checkpoint, case, tmp_path)
    options = {"method": Everywhere, "kernel_features": EVERY_FORM}
    driver = Driver(packed, **options)
    assert not driver.cost
    assert_close(driver.logprobs(PROMPT), expected)
    assert_close(parallel_logprobs(packed, 2, PROMPT, **options), expected)


def test_a_tied_table_is_handed_over_once(checkpoint, tmp_path):
    packed, _ = packed_copy(checkpoint, "gemma3_text", tmp_path)
    given = []

    class Noting(ReferenceKernels):
        def prepare_linear(self, *, weight, bias):
            given.append(weight)
            return super().prepare_linear(weight=weight, bias=bias)

        def prepare_packed_embedding(self, *, weight):
            given.append(weight)
            return super().prepare_packed_embedding(weight=weight)

    driver = Driver(packed, method=Everywhere, kernels=Noting, kernel_features=EVERY_FORM)
    assert [type(weight) for weight in given if weight.shape[0] == driver.setup.model.vocab_size] == [PackedWeight]


def test_kernels_without_packed_tables_get_dense_ones_and_the_cost_is_told(checkpoint, tmp_path):
    packed, expected = packed_copy(checkpoint, "gemma4_text", tmp_path)
    driver = Driver(packed, method=Everywhere)
    assert driver.cost["kernels"].startswith("lack packed_embeddings, so ")
    assert_close(driver.logprobs(PROMPT), expected)


def test_a_method_that_reads_no_stacks_is_told_so(checkpoint, tmp_path):
    class OnlyTables(Fields):
        read_embedding = Everywhere.read_embedding

    packed, _ = packed_copy(checkpoint, "gpt_oss", tmp_path)
    with pytest.raises(ConfigError, match=r"quantized tensor .*gate_up_proj_codes"):
        Driver(packed, method=OnlyTables)


def test_a_stack_that_lacks_an_expert_is_refused_by_name(checkpoint, tmp_path):
    packed, _ = packed_copy(checkpoint, "gpt_oss", tmp_path)
    name = "model.layers.1.mlp.experts.down_proj_scales"
    edit_tensors(packed, lambda tensors: tensors.update({name: tensors[name][:-1]}))
    with pytest.raises(ConfigError, match=f"{name} has shape .* lacks expert"):
        Driver(packed, method=Everywhere)
