"""Every fault is found before a weight is read: these models have none."""

import json

import pytest
from core_engine import LLM, ConfigError, PluginError
from core_engine.plugin import features
from core_engine_builtin.cpu import RECORDING
from transformers import AutoConfig

from tests.self_tests import faults
from tests.tiny import tiny_tokenizer

pytestmark = pytest.mark.usefixtures("self_tested")

SIZES = {"vocab_size": 5003, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4, "dtype": "float32"}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "max_position_embeddings": 4096}
SETTINGS = {
    "llama": {},
    "mistral": {"sliding_window": 40},
    "gemma2": {},
    "bert": {"architectures": ["BertForSequenceClassification"]},
    "gpt_oss": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 48, "moe_intermediate_size": 64},
    "qwen3_next": {"num_experts": 4, "num_experts_per_tok": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
EVERYTHING = {features.SLIDING_WINDOW, features.SOFT_CAP, features.SINKS}
REFERENCE = {"attention_backend": "reference", "kernel_backend": "reference"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders, tokenizer = {}, tiny_tokenizer()
    for model_type, settings in SETTINGS.items():
        folders[model_type] = folder = tmp_path_factory.mktemp(model_type)
        AutoConfig.for_model(model_type, **SIZES | settings).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "model.safetensors").write_bytes(b"not weights")
    return folders


def refused(kind):
    return pytest.raises(PluginError, match=rf"(?s)^{kind} backend 'mine'.*failed its self-test")


@pytest.mark.parametrize("model_type", SETTINGS)
def test_without_a_fault_start_up_gets_as_far_as_the_weights(models, model_type):
    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        LLM(models[model_type], device="cpu", attention_backend="cpu", kernel_backend="cpu")


@pytest.mark.parametrize(("model_type", "source"), faults.KERNELS.values(), ids=faults.KERNELS)
@pytest.mark.thinned(2)
def test_kernels(site, models, model_type, source):
    site.plugin(source=source, kind="kernels")
    with refused("kernels") as caught:
        LLM(models[model_type], **REFERENCE | {"kernel_backend": "mine"})
    caught.match("values are wrong|no kernel image|wrote outside")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_without_a_fault_adapters_pass(models, dtype):
    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        LLM(models["llama"], dtype=dtype, enable_lora=True, attention_backend="reference", kernel_backend="cpu")


@pytest.mark.parametrize("source", faults.ADAPTERS.values(), ids=faults.ADAPTERS)
def test_kernels_for_adapters(site, models, source):
    site.plugin(source=source, kind="kernels")
    with refused("kernels") as caught:
        LLM(models["llama"], enable_lora=True, **REFERENCE | {"kernel_backend": "mine"})
    caught.match("add_low_rank.*values are wrong")


@pytest.mark.parametrize("source", faults.ENCODERS.values(), ids=faults.ENCODERS)
def test_kernels_for_encoders(site, models, source):
    site.plugin(source=source, kind="kernels")
    with refused("kernels") as caught:
        LLM(models["bert"], **REFERENCE | {"kernel_backend": "mine"})
    caught.match("values are wrong")


@pytest.mark.parametrize(("model_type", "source"), faults.ATTENTION.values(), ids=faults.ATTENTION)
@pytest.mark.thinned(2)
def test_attention(site, models, model_type, source):
    site.plugin(source=source, features=EVERYTHING)
    with refused("attention") as caught:
        LLM(models[model_type], **REFERENCE | {"attention_backend": "mine"})
    caught.match("values are wrong|no kernel image")


@pytest.mark.parametrize(("fault", "outcome"), [("pass", ConfigError), (faults.NO_SPANS, PluginError)])
def test_spans(site, models, fault, outcome):
    both_ways = """
        from dataclasses import replace
        class Backend(Base):
            def describe(self):
                spec = super().describe()
                for _, mixer in spec.mixers():
                    object.__setattr__(mixer, "bidirectional", True)
                return replace(spec, longest_span=64)
    """
    site.plugin("spans", both_ways, kind="architecture", model_types=("mistral",), priority=100)
    site.plugin(source=faults.before("plan", fault), features={*EVERYTHING, features.BIDIRECTIONAL})
    with pytest.raises(outcome, match=r"values are wrong|model\.safetensors"):
        LLM(models["mistral"], **REFERENCE | {"attention_backend": "mine"})


@pytest.mark.parametrize("source", faults.WORKERS.values(), ids=faults.WORKERS)
def test_workers(site, models, source):
    site.plugin(source=source, kind="worker")
    with refused("worker"):
        LLM(models["llama"], device="mine")


@pytest.mark.parametrize(
    ("kind", "flag", "source"),
    [
        (kind, flag, base + faults.before(method, f"return on_a_thread(super().{method}, arguments)"))
        for kind, flag, base, method in [
            ("kernels", "kernel_backend", faults.CPU_KERNELS, "rms_norm"),
            ("attention", "attention_backend", faults.CPU_ATTENTION, "run"),
        ]
    ],
    ids=["kernels", "attention"],
)
def test_work_that_a_recording_cannot_see(site, models, kind, flag, source):
    source += """
from concurrent.futures import ThreadPoolExecutor
def on_a_thread(call, arguments):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.inference_mode()(call), **arguments).result()
"""
    site.plugin(source=source, kind=kind, features={RECORDING})
    with refused(kind) as caught:
        LLM(models["llama"], **{flag: "mine"})
    caught.match("right when called, but in a replay")


@pytest.mark.parametrize("weight", faults.QUANTIZATION.values(), ids=faults.QUANTIZATION)
def test_quantization(site, models, tmp_path, weight):
    pytest.importorskip("engine_gptq")
    site.plugin(source=faults.reading(weight), kind="quantization")
    config = json.loads((models["llama"] / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mine", "bits": 4, "group_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").write_bytes(b"not weights")
    with refused("quantization") as caught:
        LLM(tmp_path, tokenizer=str(models["llama"]), **REFERENCE)
    caught.match("values are wrong|`codes` must lie in")


def test_quantizing_on_load(site, models):
    source = """
        from core_engine.model.matrix import round_to_nearest
        class Backend(Base):
            def quantize(self, *, weight):
                packed = round_to_nearest(weight, 8)
                packed.scales[256:] *= 2
                return packed
    """
    site.plugin(source=source, kind="quantization", features={features.QUANTIZE_ON_LOAD})
    with refused("quantization") as caught:
        LLM(models["llama"], quantization="mine", **REFERENCE)
    caught.match("changed by")


@pytest.mark.slow
def test_a_sum_over_ranks_that_stops_after_one_buffer(site, weightless, monkeypatch):
    source = faults.before("all_reduce", "a.tensor = a.tensor[:, :65536]")
    site.plugin(source=source, kind="worker", features={features.TENSOR_PARALLEL})
    monkeypatch.setenv("PYTHONPATH", str(site.folder), prepend=":")
    with refused("worker") as caught:
        LLM(weightless, device="mine", tensor_parallel_size=2)
    caught.match("all_reduce of 300000 values")
