"""A GGUF file wherever a model can be named."""

import json
import logging

import gguf
import numpy as np
import pytest
import torch
from core_engine import ConfigError, RequestError, SamplingParams
from core_engine.cli.batch.identity import identify
from core_engine.cli.main import main
from core_engine.config.args import EngineArgs
from core_engine.loaders.hub import _Cache
from core_engine.registry.description import describe_model
from core_engine.testing import assert_conforms
from core_engine_vllm.arguments import EngineArgs as VllmArgs
from engine_gguf.generation import end_ids
from engine_gguf.metadata import Metadata
from engine_gguf.method import random_blocks

from tests.gguf_files.scoring import assert_close, file_logprobs, started, tokenizer_of
from tests.gguf_files.writing import write_llama
from tests.model.hub import EVERYTHING, REPOSITORY, serving
from tests.tiny import tiny_checkpoint

TOKENS = [1, *range(240, 265)]


@pytest.mark.parametrize("kind", ["loader", "quantization"])
def test_it_conforms(kind):
    assert_conforms(kind, "gguf")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "repository"
    for name in "tiny-Q4_0", "tiny-Q4_0_8_8", "tiny-UD-Q4_0", "mmproj-F16", "tiny.f16":
        write_llama(folder / f"{name}.gguf")
    write_llama(folder / "Q8_0" / "tiny-Q8_0.gguf", parts=6)
    (folder / "config.json").write_text("{}")
    with serving(folder, tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("Q4_0", {"tiny-Q4_0.gguf"}),
        ("UD-Q4_0", {"tiny-UD-Q4_0.gguf"}),
        ("F16", {"tiny.f16.gguf"}),
        ("tiny-Q4_0_8_8.gguf", {"tiny-Q4_0_8_8.gguf"}),
        ("q8_0", {"Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"}),
    ],
)
def test_a_tag_downloads_that_model_alone_and_then_needs_no_hub(hub, tag, names):
    expected = file_logprobs(f"{REPOSITORY}:{tag}", TOKENS)
    assert {path.partition(hub.commit + "/")[2] for path in hub.requests if "/resolve/" in path} == names
    hub.faults[EVERYTHING] = 503
    assert file_logprobs(f"{REPOSITORY}:{tag}", TOKENS).equal(expected)


@pytest.mark.parametrize(("tag", "problem"), [("", "several GGUF models"), (":Q2_K", "no GGUF model for 'Q2_K'")])
def test_an_unclear_tag_lists_the_choices_and_downloads_nothing(hub, tag, problem):
    with pytest.raises(ConfigError, match=f"{problem} .*tiny-Q4_0.gguf"):
        describe_model(EngineArgs(model=REPOSITORY + tag))
    assert not [path for path in hub.requests if "/resolve/" in path]


def test_a_folder_with_both_formats_is_read_as_asked(tmp_path):
    path = write_llama(tiny_checkpoint(tmp_path) / "model.gguf")
    asked = [(tmp_path, "auto"), (tmp_path, "gguf"), (path, "auto")]
    found = [describe_model(EngineArgs(model=str(model), load_format=name)).loader for model, name in asked]
    assert found == ["hf", "gguf", "gguf"]
    with pytest.raises(ConfigError, match="reads whole folders"):
        describe_model(EngineArgs(model=str(path), load_format="hf"))


def test_nothing_beside_the_file_is_read(tmp_path):
    for name in "config", "adapter_config", "generation_config", "quantize_config", "tokenizer":
        (tmp_path / f"{name}.json").write_text("not JSON")
    with started(write_llama(tmp_path / "model.gguf", "F16"), dtype="auto", quantization="gguf") as llm:
        assert (llm.engine.model.dtype, llm.get_tokenizer().encode("ab")) == ("float16", [1, 264])


def test_another_tokenizer_replaces_a_vocabulary_that_cannot_be_read(tmp_path, caplog):
    path = write_llama(tiny_checkpoint(tmp_path) / "model.gguf", keys={"tokenizer.ggml.model": "novel"})
    with started(path, tokenizer=str(tmp_path)) as llm:
        assert llm.get_tokenizer().bos_token_id == 0
    assert "and the model 265, so it is probably another model's" in caplog.text


def test_the_template_comes_from_the_file_and_cannot_leave_the_sandbox(tmp_path):
    keys = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
        "tokenizer.chat_template.escape": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
    }
    messages, params = [{"role": "user", "content": "ab"}], SamplingParams(max_tokens=1)
    with started(write_llama(tmp_path / "model.gguf", keys=keys)) as llm:
        assert llm.chat(messages, params)[0].prompt_token_ids == [1, 264, 2]
        spelled = llm.chat([{"role": "user", "content": "</s>"}], params)[0].prompt_token_ids
        assert spelled.count(2) == 1
        with pytest.raises(RequestError, match="unsafe"):
            llm.chat(messages, params, chat_template="escape")


@pytest.mark.parametrize(("adds_bos", "ids"), [(True, [1, 264]), (False, [264])])
def test_a_chat_gets_the_bos_that_its_template_leaves_out(tmp_path, adds_bos, ids):
    template = "  {% for message in messages %}{{ message.content }}{% endfor %}"
    keys = {"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds_bos}
    with started(write_llama(tmp_path / "model.gguf", keys=keys)) as llm:
        assert llm.chat([{"role": "user", "content": "ab"}], SamplingParams(max_tokens=1))[0].prompt_token_ids == ids


def test_yarn_has_the_scale_that_llama_cpp_gives_it(tmp_path, caplog):
    yarn = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}
    expected = file_logprobs(write_llama(tmp_path / "a.gguf", keys=yarn), TOKENS)
    stated = write_llama(tmp_path / "b.gguf", keys=yarn | {"llama.rope.scaling.yarn_attn_factor": 0.878})
    assert file_logprobs(stated, TOKENS).equal(expected)
    assert caplog.text.count("b.gguf' has a yarn_attn_factor of 0.878") and "a.gguf' has" not in caplog.text


def test_solar_goes_on_after_an_end():
    tokens = ["a", "<|end|>", "<|calls|>", "<|flush|>"]
    assert end_ids(Metadata("", {}), tokens) == [2, 3]
    assert end_ids(Metadata("", {}), tokens[:2]) == [1]


def test_a_file_without_the_suffix_is_read_when_the_format_is_named(tmp_path):
    expected = file_logprobs(path := write_llama(tmp_path / "model.gguf"), TOKENS)
    blob = path.rename(tmp_path / "sha256-0a1b")
    with pytest.raises(ConfigError, match="--load-format"):
        started(blob)
    assert file_logprobs(blob, TOKENS, load_format="gguf").equal(expected)


def test_half_of_a_split_model_is_not_taken_for_a_cached_one(hub):
    file_logprobs(f"{REPOSITORY}:Q8_0", TOKENS)
    cache = _Cache(REPOSITORY, None, "Q8_0")
    assert cache.has_weights(hub.commit)
    next(cache.folder.rglob("*00002-of-00002.gguf")).unlink()
    assert not cache.has_weights(hub.commit)


def test_a_download_that_was_preallocated_and_never_finished_is_refused(tmp_path):
    whole = (path := write_llama(tmp_path / "model.gguf")).read_bytes()
    start = gguf.GGUFReader(path).data_offset + 100
    path.write_bytes(whole[:start].ljust(len(whole), b"\0"))
    with pytest.raises(ConfigError, match=r"norm.weight .* is all zeros"):
        started(path)


@pytest.mark.parametrize(
    ("content", "hint"),
    [("", "is empty"), ("\n<!DOCTYPE html>", "a web page"), ("version https://git-lfs.github.com/", "git lfs pull")],
)
def test_what_was_saved_in_place_of_the_model_is_named(tmp_path, content, hint):
    (path := tmp_path / "model.gguf").write_text(content)
    with pytest.raises(ConfigError, match=hint):
        started(path)


def test_a_link_that_leads_nowhere_is_named(tmp_path):
    (link := tmp_path / "model.gguf").symlink_to(tmp_path / "gone")
    with pytest.raises(ConfigError, match="leads nowhere"):
        started(link)


def test_merges_never_make_a_control_token(tmp_path):
    kinds = gguf.TokenType
    types = [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 4, kinds.CONTROL, kinds.NORMAL]
    keys = {"tokenizer.ggml.token_type": list(map(int, types)), "tokenizer.ggml.add_space_prefix": False}
    tokenizer = tokenizer_of(write_llama(tmp_path / "model.gguf", keys=keys))
    assert (tokenizer.encode("ab"), tokenizer.encode("ab", split_special_tokens=True)) == ([1, 263], [1, 260, 261])


def test_every_stated_ending_counts(tmp_path):
    keys = {"tokenizer.ggml.eot_token_id": 260, "tokenizer.ggml.eos_token_ids": [261, 999]}
    model = describe_model(EngineArgs(model=str(write_llama(tmp_path / "model.gguf", keys=keys))))
    assert model.eos_token_ids == {2, 260, 261}


def test_sampling_defaults_come_from_the_file(tmp_path, caplog):
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}
    with caplog.at_level(logging.INFO, "core_engine"), started(write_llama(tmp_path / "model.gguf", keys=keys)):
        assert "from general.sampling: temperature=0.7, top_k=20, repetition_penalty=1.1" in caplog.text
    path = write_llama(tmp_path / "model.gguf", keys=keys | {"general.sampling.mirostat": 2})
    with pytest.raises(ConfigError, match="sets mirostat, which core-engine does not implement"):
        started(path)
    started(path, generation_config="vllm").close()


def test_a_rare_type_is_expanded_and_start_up_says_what_it_costs(tmp_path, caplog):
    kind = gguf.GGMLQuantizationType.NVFP4
    blocks = random_blocks(kind, 265, 64)
    dense = gguf.dequantize(blocks, kind)
    rare = write_llama(tmp_path / "a.gguf", edit=lambda w: w.add_tensor("output.weight", blocks, raw_dtype=kind))
    plain = write_llama(tmp_path / "b.gguf", edit=lambda w: w.add_tensor("output.weight", dense.astype(np.float32)))
    expected = file_logprobs(plain, TOKENS)
    assert "expands" not in caplog.text
    assert_close(file_logprobs(rare, TOKENS), expected)
    assert "the loader 'gguf' expands the tensors that no kernel reads (1 of NVFP4)" in caplog.text


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    blocks = torch.full((265, 68), 255, dtype=torch.uint8).numpy()
    kind = gguf.GGMLQuantizationType.Q8_0
    path = write_llama(tmp_path / "model.gguf", edit=lambda w: w.add_tensor("output.weight", blocks, raw_dtype=kind))
    with pytest.raises(ConfigError, match=r"lm_head.*not finite"):
        started(path)


def test_a_batch_knows_the_model_by_the_contents_of_all_its_parts(tmp_path):
    def identity(folder):
        return identify([], EngineArgs(model=str(tmp_path / folder / "model-00001-of-00003.gguf")), {})

    for folder in "first", "moved":
        write_llama(tmp_path / folder / "model.gguf", parts=4)
    write_llama(tmp_path / "moved" / "other.gguf", "Q4_0")
    assert identity("first") == identity("moved")
    last = tmp_path / "moved" / "model-00003-of-00003.gguf"
    last.write_bytes(last.read_bytes()[:-1] + b"\x01")
    assert identity("first").model != identity("moved").model


def test_doctor_names_the_loader(tmp_path, capsys):
    main(["doctor", str(write_llama(tmp_path / "model.gguf")), "--json"])
    chosen = json.loads(capsys.readouterr().out)["model"]["chosen"]
    assert (chosen["loader"], chosen["architecture"], chosen["quantization"]) == ("gguf", "llama", "gguf")


def test_vllms_callers_get_the_configuration(tmp_path):
    assert VllmArgs(str(write_llama(tmp_path / "model.gguf"))).create_model_config().max_model_len == 64
