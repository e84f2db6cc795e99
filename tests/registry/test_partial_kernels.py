"""A kernels plugin that writes one operation."""

import logging
import sys

import pytest
from core_engine import LLM, PluginError, SamplingParams
from core_engine.plugin import features
from core_engine.testing import check

from tests.registry.site import choose, messages, read
from tests.tiny import tiny_checkpoint

SMALL = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 8}
START = "import torch\ncalls = []\nclass Backend(PartialKernels):\n"
NORM = """
    def rms_norm(self, *, x, weight, eps, out):
        calls.append(1)
        out.copy_(torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps))
"""
ACTIVATION = """
    def gated_activation(self, *, gate, up, activation, out):
        calls.append(1)
        self.rest.gated_activation(gate=gate, up=up, activation=activation, out=out)
"""
PRODUCT = """
    def linear(self, *, x, weight, out):
        calls.append(1)
        out.copy_(torch.nn.functional.linear(x, *weight))
"""
PREPARE = """
    def prepare_linear(self, *, weight, bias):
        return weight.float(), bias
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


def logprobs(llm):
    [result] = llm.generate("Hello", SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    return [next(iter(entry.values())).logprob for entry in result.prompt_logprobs[1:]]


@pytest.mark.parametrize(
    ("source", "calls"), [(NORM, 5), (ACTIVATION, 2), (PREPARE + PRODUCT, 12)], ids=["norm", "activation", "linear"]
)
def test_every_use_of_its_operation_reaches_it_and_the_next_best_do_the_rest(site, model, caplog, source, calls):
    with LLM(model, **SMALL) as llm:
        expected = logprobs(llm)
    site.plugin(source=START + source, kind="kernels", priority=100)
    assert not messages(read("kernels"), "incompatible")
    with caplog.at_level(logging.INFO, "core_engine"), LLM(model, **SMALL) as llm:
        (made := sys.modules["demo_mine.backend"].calls).clear()
        assert logprobs(llm) == pytest.approx(expected, abs=1e-4)
    assert len(made) == calls and "kernels: mine+cpu" in caplog.text


def test_several_stand_one_behind_another(site):
    site.plugin("a", START + NORM, kind="kernels", priority=100)
    site.plugin("b", START + ACTIVATION, kind="kernels", priority=50)
    site.plugin("unasked", START + NORM, kind="kernels", priority=-1)
    assert choose().kernels == ("a", "b", "cpu")
    assert choose(kernel_backend="unasked").kernels == ("unasked", "a", "b", "cpu")
    assert choose(kernel_backend="cpu").kernels == ("cpu",)


def test_one_that_leaves_the_products_alone_still_serves_packed_weights(site, model):
    site.plugin(source=START + NORM, kind="kernels", priority=100)
    with LLM(model, quantize_head=4, kernel_backend="cpu", **SMALL) as llm:
        expected = logprobs(llm)
    with LLM(model, quantize_head=4, kernel_backend="mine", **SMALL) as llm:
        assert logprobs(llm) == pytest.approx(expected, abs=1e-4)


def test_one_that_multiplies_must_name_packed_weights_itself(site):
    site.plugin(source=START + PREPARE + PRODUCT, kind="kernels")
    with pytest.raises(PluginError, match=features.PACKED_WEIGHTS):
        choose(quantize_head=4, kernel_backend="mine")


def test_a_wrong_one_is_blamed_and_not_the_kernels_behind_it(site, model, caplog):
    site.plugin(source=START + NORM.replace("eps))", "0.5))"), kind="kernels", priority=100)
    LLM(model, **SMALL).close()
    assert "backend 'mine' failed its self-test" in caplog.text and "'cpu' failed" not in caplog.text


def test_an_operation_without_its_prepare_is_refused(site):
    site.plugin(source=START + PRODUCT, kind="kernels")
    with pytest.raises(PluginError, match=r"writes linear\(\), and so must write prepare_linear"):
        choose(kernel_backend="mine")


def test_the_kit_checks_it(site):
    site.plugin("right", START + NORM, kind="kernels")
    site.plugin("wrong", START + NORM.replace("eps))", "0.5))"), kind="kernels")
    reports = [check("kernels", name, dtype="float32", match="rms_norm") for name in ("right", "wrong")]
    assert [report.passed for report in reports] == [True, False]
