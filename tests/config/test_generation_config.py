"""The sampling defaults in a checkpoint's generation_config.json."""

import asyncio
import json
import logging
from string import ascii_letters

import pytest
from core_engine import LLM, AsyncLLM, ConfigError, SamplingParams

from tests.tiny import VOCAB_SIZE, tiny_checkpoint

PROMPT = "The capital of France is"
SMALL = {"device": "cpu", "max_model_len": 128, "num_gpu_blocks_override": 16, "seed": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def stating(folder):
    def write(**settings):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return folder

    return write


def tokens(folder, params=None, **options):
    """From a fresh engine, so that its first request always gets the same seed."""
    with LLM(folder, **SMALL | options) as llm:
        return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        ({"temperature": 0.3}, {"temperature": 0.3}),
        ({"top_k": 3}, {"top_k": 3}),
        ({"top_p": 0.3}, {"top_p": 0.3}),
        ({"min_p": 0.4}, {"min_p": 0.4}),
        ({"repetition_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"do_sample": False, "temperature": 0.7, "top_k": 50}, {"temperature": 0}),
        ({"max_new_tokens": 5}, {"max_tokens": 5}),
        ({"max_tokens": 5}, {"max_tokens": 5}),
        ({"stop": list(ascii_letters)}, {"stop": list(ascii_letters)}),
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"typical_p": 0.9, "do_sample": False, "min_length": 1}, {"temperature": 0}),
        ({"stop_strings": list(ascii_letters)}, {"stop": list(ascii_letters)}),
        ({"suppress_tokens": list(range(200))}, {"logit_bias": dict.fromkeys(range(200), -100)}),
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.thinned(3)
def test_generate_without_parameters_samples_as_the_checkpoint_says(stating, stated, meant):
    plain, expected = tokens(stating()), tokens(stating(), SamplingParams(**meant))
    assert tokens(stating(**stated)) == expected != plain


def test_chat_streams_and_a_none_among_the_parameters_take_the_defaults_too(stating):
    async def last(llm):
        return [result async for result in llm.generate(PROMPT)][-1]

    folder, greedy = stating(top_k=1, max_new_tokens=7), SamplingParams(temperature=0, max_tokens=7)
    with LLM(folder, **SMALL) as llm, AsyncLLM(folder, **SMALL) as streaming:
        said, expected = (llm.chat([{"role": "user", "content": PROMPT}], one, False)[0] for one in (None, greedy))
        assert said.outputs[0].token_ids == expected.outputs[0].token_ids
        said, expected = llm.generate([PROMPT] * 2, [None, greedy], use_tqdm=False)
        assert said.outputs[0].token_ids == expected.outputs[0].token_ids
        assert asyncio.run(last(streaming)).outputs[0].token_ids == expected.outputs[0].token_ids


def test_explicit_parameters_stay_as_written(stating):
    plain = tokens(stating(), SamplingParams())
    assert tokens(stating(top_k=1, repetition_penalty=0.2, max_new_tokens=3), SamplingParams()) == plain


def test_generation_config_vllm_takes_no_defaults_and_refuses_none(stating):
    plain = tokens(stating())
    assert tokens(stating(top_k=1, num_beams=4), generation_config="vllm") == plain


def test_generation_config_vllm_keeps_the_end_of_text_ids(stating):
    plain = tokens(stating())
    assert tokens(stating(eos_token_id=[plain[2]]), generation_config="vllm") == plain[:3]


def test_start_up_shows_the_defaults_and_how_to_turn_them_off(stating, caplog):
    with caplog.at_level(logging.INFO, "core_engine"):
        tokens(stating(temperature=0.6, top_p=0.95))
    [line] = [message for message in caplog.messages if "generation_config.json" in message]
    assert "temperature=0.6, top_p=0.95" in line and "--generation-config vllm" in line


def test_changing_the_defaults_that_were_handed_out_changes_no_later_call(stating):
    with LLM(stating(temperature=0.6, stop_strings=["a"]), **SMALL) as llm:
        mine = llm.get_default_sampling_params()
        mine.temperature = 2
        mine.stop.append("b")
        assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, stop=["a"])


def test_a_least_length_above_the_default_limit_is_cut_to_it(stating):
    folder = stating(min_new_tokens=40, eos_token_id=list(range(200)))
    assert len(tokens(folder)) == SamplingParams().max_tokens


@pytest.mark.parametrize(
    ("stated", "found"),
    [
        ({"num_beams": 4}, "sets num_beams"),
        ({"typical_p": 0.9}, "sets typical_p"),
        ({"no_repeat_ngram_size": 3}, "sets no_repeat_ngram_size"),
        ({"bad_words_ids": [[5]]}, "sets bad_words_ids"),
        ({"forced_bos_token_id": 0}, "sets forced_bos_token_id"),
        ({"max_time": 10}, "sets max_time"),
        ({"num_return_sequences": 2}, "sets num_return_sequences"),
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"eos_token_id": "."}, "eos_token_id must be"),
        ({"do_sample": "false"}, "do_sample must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"min_new_tokens": "few", "max_new_tokens": 9}, "fix: correct it"),
        ({"top_p": 95}, "top_p must be"),
        ({"suppress_tokens": [VOCAB_SIZE]}, "from 0 to 319"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_with_the_remedy(stating, stated, found):
    with pytest.raises(ConfigError, match=rf'(?s)generation_config\.json.*{found}.*generation_config="vllm"'):
        tokens(stating(**stated))


def test_settings_that_are_written_out_at_their_neutral_values_change_nothing(stating):
    plain = tokens(stating())
    neutral = {"num_beams": 1, "typical_p": 1.0, "min_length": 0, "bad_words_ids": None, "temperature": None}
    assert tokens(stating(do_sample=True, max_length=20, use_cache=True, **neutral)) == plain


USUAL = {
    "llama 2": {"do_sample": True, "max_length": 4096, "temperature": 0.6, "top_p": 0.9, "pad_token_id": 0},
    "llama 3": {"do_sample": True, "eos_token_id": [1, 128008, 128009], "temperature": 0.6, "top_p": 0.9},
    "qwen": {"chat_format": "chatml", "max_window_size": 6144, "max_new_tokens": 512, "top_k": 0, "top_p": 0.8},
    "qwen base": {"do_sample": False, "max_new_tokens": 2048, "stop_words_ids": [[151643]]},
    "qwen 2.5": {"do_sample": True, "repetition_penalty": 1.05, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "gemma": {"cache_implementation": "hybrid", "do_sample": True, "top_k": 64, "top_p": 0.95},
    "mistral, phi, granite": {"_from_model_config": True, "pad_token_id": 32000, "use_cache": False},
    "mistral small": {"do_sample": True, "temperature": 0.15, "max_length": 262144},
    "gpt-oss": {"do_sample": True, "eos_token_id": [200002, 199999, 1], "pad_token_id": 199999},
    "deepseek": {"_from_model_config": True, "do_sample": True, "temperature": 0.6, "top_p": 0.95},
}


@pytest.mark.parametrize("family", USUAL)
@pytest.mark.thinned(2)
def test_the_settings_that_checkpoints_usually_have_start(stating, family):
    assert tokens(stating(bos_token_id=0, transformers_version="4.45.0", **USUAL[family]))


def test_max_length_limits_nothing_and_says_so_if_it_is_below_the_models(stating, caplog):
    assert tokens(stating(max_length=4096)) == tokens(stating()) and "max_length" not in caplog.text
    assert tokens(stating(max_length=8)) == tokens(stating()) and "max_length=8" in caplog.text


def test_config_json_stands_in_only_for_a_missing_generation_config(stating, tmp_path):
    folder = tiny_checkpoint(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"top_k": 1, "repetition_penalty": 0.2}))
    assert tokens(folder) == tokens(stating())
    (folder / "generation_config.json").unlink()
    assert tokens(folder) == tokens(stating(top_k=1, repetition_penalty=0.2))


def test_the_checkpoints_stops_give_way_to_a_request_that_they_would_spoil(stating):
    with LLM(stating(stop_strings=[" "]), **SMALL) as llm:
        params = llm.engine.sampling_defaults.params
        [result] = llm.generate(PROMPT, params(structured_outputs={"choice": ["a b"]}), use_tqdm=False)
        assert result.outputs[0].text == "a b"
        assert llm.generate(PROMPT, params(detokenize=False), use_tqdm=False)
