from argparse import ArgumentParser

import pytest
from core_engine import LLM, ConfigError, SamplingParams
from core_engine.cli.engine_flags import add_engine_arguments, engine_options
from core_engine.config.aliases import engine_args
from core_engine.config.speculation import read_speculation
from core_engine.engine.speculation.costs import Costs
from core_engine.server.budget import Budget
from core_engine.server.metrics import Metrics

from tests.tiny import always_guessing, tiny_checkpoint


def read(config, **options):
    return read_speculation(engine_args(model="big", speculative_config=config, **options))


def test_the_flag_takes_json():
    add_engine_arguments(parser := ArgumentParser())
    args = parser.parse_args(["big", "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}'])
    assert read_speculation(engine_args(**engine_options(args))).draft.tokens == 2


def test_vllms_spellings_are_understood():
    ngram = read({"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4, "model": None})
    assert (ngram.lookup_tokens, ngram.shortest_match, ngram.longest_match, ngram.draft) == (5, 2, 4, None)
    assert read({"model": "ngram", "prompt_lookup_min": 12}).longest_match == 12
    assert read({"model": "small", "num_speculative_tokens": 2}).draft.model == "small"
    for method in ("mtp", "deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp", "glm4_moe_mtp"):
        draft = read({"method": method, "model": "big"}).draft
        assert (draft.model, draft.tokens) == (None, 4)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"method": "eagle3", "model": "head"}, {}, "'eagle3' is not supported; use one of ngram, draft_model, mtp"),
        ({"num_speculative_tokens": 3}, {}, 'needs a "method"'),
        ({"method": "draft_model"}, {}, "needs the draft's name"),
        ({"method": "mtp", "model": "small"}, {}, "reads no other model"),
        ({"method": "mtp", "prompt_lookup_max": 3}, {}, "only for ngram"),
        ({"method": "ngram", "num_speculative_token": 3}, {}, "did you mean 'num_speculative_tokens'"),
        ({"method": "ngram", "rejection_sample_method": "synthetic"}, {}, "no setting 'rejection_sample_method'"),
        ({"method": "ngram", "num_speculative_tokens": "3"}, {}, "must be of type int"),
        ({"method": "ngram", "num_speculative_tokens": 0}, {}, "set prompt_lookup_tokens=0"),
        ({"method": "ngram", "prompt_lookup_max": 10**6}, {}, "at most 64"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 3}, {}, "must not be above"),
        ({"method": "ngram"}, {"prompt_lookup_tokens": 0}, "contradicts"),
        ({"model": "small", "draft_tensor_parallel_size": 1}, {"tensor_parallel_size": 2}, "split as the model is"),
    ],
)
def test_the_rest_is_refused_with_its_remedy(config, options, message):
    with pytest.raises(ConfigError, match=message):
        read(config, **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("options", "guesses"),
    [
        ({}, True),
        ({"prompt_lookup_tokens": 0}, False),
        ({"kernel_backend": "reference"}, False),
        ({"attention_backend": "reference"}, False),
        ({"attention_backend": "reference", "prompt_lookup_tokens": 4}, True),
        ({"model_impl": "transformers"}, False),
    ],
)
def test_prompt_lookup_is_on_unasked_just_where_it_changes_no_bit(llama, monkeypatch, options, guesses):
    monkeypatch.setattr(Costs, "of_rows", lambda *_: 0.0)
    with LLM(llama, device="cpu", **options) as llm:
        llm.generate("Hello", SamplingParams(max_tokens=20, allowed_token_ids=[40]))
        assert bool(llm.engine.stats().accepted_tokens) == guesses


def test_guesses_are_counted_under_vllms_names(llama):
    with LLM(llama, **always_guessing(4)) as llm:
        llm.generate({"prompt_token_ids": [40] * 20}, SamplingParams(max_tokens=11, allowed_token_ids=[40]))
        read = Metrics("m", llm.engine.stats, Budget(1, by_key=False)).registry.get_sample_value
        names = ("drafts", "draft_tokens", "accepted_tokens")
        assert [read(f"vllm:spec_decode_num_{name}_total", {"model_name": "m"}) for name in names] == [2, 8, 8]
