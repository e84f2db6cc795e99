import json

import pytest
from core_engine import LLM, ConfigError, SamplingParams
from core_engine.loaders.files import ModelFiles
from core_engine.loaders.folder import FolderLoader
from core_engine.plugin import LoaderSpec

from tests.tiny import tiny_checkpoint

LINEAR = {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
OLD_AND_NEW = [{"rope_theta": 500.0, "rope_scaling": LINEAR}, {"rope_parameters": PLAIN | LINEAR}]
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}


def config_of(folder, stored, overrides):
    (folder / "config.json").write_text(json.dumps(stored))
    return FolderLoader(spec=LoaderSpec(files=ModelFiles(str(folder), overrides=overrides))).config().get_text_config()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stored", OLD_AND_NEW)
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": DYNAMIC}, PLAIN | DYNAMIC),
        ({"rope_parameters": DYNAMIC}, PLAIN | DYNAMIC),
        ({"rope_scaling": None}, PLAIN),
        ({"rope_theta": 7.0}, LINEAR | {"rope_theta": 7.0}),
    ],
)
def test_an_override_of_rope_holds_however_the_checkpoint_spells_it(tmp_path, stored, overrides, rope, nested):
    stored = {"model_type": "llama", **stored}
    stored = {"model_type": "llava", "text_config": stored} if nested else stored
    assert config_of(tmp_path, stored, overrides).rope_parameters == rope


def test_a_nested_configuration_is_updated_and_a_slip_is_refused(tmp_path):
    stored = {"model_type": "llava", "text_config": {"model_type": "llama", "num_hidden_layers": 3, "vocab_size": 9}}
    config = config_of(tmp_path, stored, {"text_config": {"vocab_size": 11}, "num_hidden_layers": 2})
    assert (config.model_type, config.num_hidden_layers, config.vocab_size) == ("llama", 2, 11)
    with pytest.raises(ConfigError, match="did you mean 'rope_scaling'"):
        config_of(tmp_path, stored, {"rope_scalling": DYNAMIC})


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_overrides_give_the_model_that_was_saved_with_them(tmp_path, model_impl):
    settings = {"rope_parameters": PLAIN | LINEAR, "max_position_embeddings": 1024}

    def scores(folder, **options):
        with LLM(folder, model_impl=model_impl, max_model_len=1024, **options) as llm:
            return llm.generate("The quick brown fox", SamplingParams(prompt_logprobs=1))[0].prompt_logprobs

    saved = scores(tiny_checkpoint(tmp_path / "saved", **settings))
    assert scores(tiny_checkpoint(tmp_path / "plain"), hf_overrides=settings) == saved


def test_sampling_defaults_are_overridden_under_any_of_their_names(tmp_path):
    stated = {"do_sample": False, "max_new_tokens": 9, "top_k": 5}
    (tiny_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(stated))
    for source, top_k in (("auto", 5), ("vllm", 0)):
        overrides = {"temperature": 0.5, "max_tokens": 3}
        with LLM(tmp_path, generation_config=source, override_generation_config=overrides) as llm:
            params = llm.get_default_sampling_params()
        assert (params.temperature, params.max_tokens, params.top_k) == (0.5, 3, top_k)
    with pytest.raises(ConfigError, match="no setting 'heat'"):
        LLM(tmp_path, override_generation_config={"heat": 1})
