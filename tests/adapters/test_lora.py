import json
import shutil

import pytest
import torch
from core_engine import LLM, ConfigError, LoRARequest, RequestError
from safetensors.torch import load_file, save_file

from tests.adapters.made import SMALL, adapter, answered, scored
from tests.engine.faults import fail_step
from tests.tiny import tiny_checkpoint, tiny_tokenizer
from tests.zoo.checkpoints import build

ENDS = ["embed_tokens", "lm_head", "q_proj"]
KINDS = {
    "plain": {},
    "some modules": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "r": 17},
    "rslora": {"use_rslora": True, "lora_alpha": 5},
    "patterns": {"rank_pattern": {"k_proj": 9, "layers.0.mlp.down_proj": 1}, "alpha_pattern": {"^.*1.*gate_proj": 30}},
    "embedding and head": {"target_modules": ENDS},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def kinds(base, tmp_path_factory):
    return [adapter(base, tmp_path_factory.mktemp("lora"), seed, **kind) for seed, kind in enumerate(KINDS.values())]


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base, enable_lora=True, max_loras=2, max_lora_rank=20, **SMALL) as llm:
        yield llm


def assert_agrees(llm, made, tolerance=1e-3):
    plain, *found = scored(llm, None, *(request for request, _ in made))
    for ours, (_, theirs) in zip(found, made, strict=True):
        assert ours == pytest.approx(theirs, abs=tolerance)
        assert plain != pytest.approx(theirs, abs=2 * tolerance)


def test_more_adapters_than_slots_agree_with_peft_in_one_batch(llm, kinds):
    assert_agrees(llm, kinds)


def test_a_restarted_worker_gets_its_adapters_again(llm, kinds, monkeypatch):
    requests = [request for request, _ in kinds[:2]]
    expected = [answer[:2] for answer in answered(llm, *requests)]
    fail_step(monkeypatch, 3)
    assert [answer[:2] for answer in answered(llm, *requests)] == expected
    assert llm.engine.stats().replicas[0].restarts == 1


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"kernel_backend": "reference", "attention_backend": "reference"}, 1e-3),
        ({"tensor_parallel_size": 2}, 1e-3),
        ({"dtype": "float16"}, 0.03),
    ],
    ids=str,
)
def test_other_backends_agree_with_peft(base, kinds, options, tolerance):
    with LLM(base, enable_lora=True, **SMALL | options) as llm:
        assert_agrees(llm, kinds, tolerance)


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
FAMILIES = {
    "llama:tied_with_biases": ENDS,
    "phi3": "all-linear",
    "gemma3_text": [*ATTENTION, "embed_tokens", "gate_proj"],
    "gemma4_text": "all-linear",
    "qwen3_5_text": "all-linear",
    "qwen3_moe": ATTENTION,
    "lfm2": "all-linear",
    "granitemoehybrid": [*ATTENTION, "in_proj"],
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
}


@pytest.mark.parametrize(("case", "modules"), FAMILIES.items())
def test_a_family_agrees_with_peft(tmp_path, case, modules):
    build(case, tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    made = adapter(tmp_path / "base", tmp_path / "lora", target_modules=modules)
    with LLM(tmp_path / "base", enable_lora=True, **SMALL) as llm:
        assert_agrees(llm, [made])


def test_a_quantized_base_takes_an_adapter_as_its_dense_twin_does(tmp_path):
    def rounded(tensors):
        tensors.update({name: tensors[name].to(torch.float8_e4m3fn).float() for name in tensors if "_proj" in name})

    def packed(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            tensors[name], tensors[f"{name}_scale"] = tensors[name].to(torch.float8_e4m3fn), torch.tensor(1.0)

    edit_tensors(tiny_checkpoint(tmp_path / "dense"), rounded)
    fp8 = tiny_checkpoint(tmp_path / "fp8")
    edit_tensors(fp8, packed)
    edit_json(fp8 / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    with LLM(fp8, enable_lora=True, **SMALL) as llm:
        assert_agrees(llm, [adapter(tmp_path / "dense", tmp_path / "lora")])


def test_a_request_has_the_same_bits_whatever_adapters_run_beside_it(base, kinds):
    requests = [None, *(request for request, _ in kinds)]
    with LLM(base, enable_lora=True, max_loras=3, max_num_batched_tokens=20, **SMALL | {"dtype": "bfloat16"}) as llm:
        together = answered(llm, *requests * 2)
    with LLM(base, enable_lora=True, enforce_eager=True, **SMALL | {"dtype": "bfloat16"}) as llm:
        alone = [answered(llm, request)[0] for request in requests]
    with LLM(base, **SMALL | {"dtype": "bfloat16"}) as llm:
        assert answered(llm, None) == alone[:1]
    assert [one[:2] for one in together] == [one[:2] for one in alone * 2]
    assert len({one[1] for one in alone}) == len(requests)


def test_blocks_are_shared_only_under_the_same_weights_even_when_a_name_is_reused(llm, base, tmp_path):
    request, _ = adapter(base, tmp_path / "lora", seed=20)
    shutil.copytree(request.lora_path, tmp_path / "copy")
    answered(llm, None)
    [first], [copied] = answered(llm, request), answered(llm, LoRARequest("other", 2, tmp_path / "copy"))
    assert (first[2], copied[2]) == (0, 32)
    _, expected = adapter(base, tmp_path / "lora", seed=21)
    assert answered(llm, request)[0][2] == 0
    assert scored(llm, request)[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("beside_its_base", [False, True])
def test_an_adapters_folder_is_a_model(base, tmp_path, beside_its_base):
    request, expected = adapter(base, tmp_path / "lora")
    if beside_its_base:
        shutil.copytree(base, request.lora_path, dirs_exist_ok=True)
        edit_json(request.lora_path / "adapter_config.json", base_model_name_or_path="nowhere/at/all")
    else:
        torch.save({}, request.lora_path / "pytorch_model_fsdp.bin")  # a trainer's own state
    with LLM(request.lora_path, **SMALL) as llm:
        assert scored(llm, None)[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"r": 21}, "max_lora_rank=21"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(llm, base, tmp_path, settings, named):
    with pytest.raises(RequestError, match=named):
        scored(llm, adapter(base, tmp_path, **settings)[0])


def test_a_retrained_module_and_another_models_adapter_are_refused(llm, base, tmp_path):
    request, _ = adapter(base, tmp_path / "head", modules_to_save=["lm_head"])
    edit_tensors(request.lora_path, lambda tensors: tensors["base_model.model.lm_head.weight"].add_(1))
    with pytest.raises(RequestError, match="whole weight of lm_head"):
        scored(llm, request)
    with pytest.raises(RequestError, match="made for another model"):
        scored(llm, adapter(tiny_checkpoint(tmp_path / "wide", hidden_size=128), tmp_path / "other")[0])


def test_a_file_does_not_stand_for_the_adapter_beside_it(llm, kinds):
    folder = kinds[0][0].lora_path
    (folder / "another.safetensors").touch()
    for path in folder / "another.safetensors", f"{folder}:another":
        with pytest.raises(RequestError, match="a whole folder"):
            scored(llm, LoRARequest("file", 1, path))


def test_an_adapter_is_never_passed_over(base, kinds):
    with LLM(base, **SMALL) as llm, pytest.raises(RequestError, match="enable_lora"):
        scored(llm, kinds[0][0])
    with pytest.raises(ConfigError, match="take no LoRA adapter"):
        LLM(base, enable_lora=True, model_impl="transformers", **SMALL)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    [path] = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})
