import pickle

import numpy as np
import pytest
from core_engine import RequestError, SamplingParams
from core_engine.config.sampling import checked


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": "hot"},
        {"top_p": -0.1},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"top_k": -2},
        {"n": 0},
        {"n": 10**6},
        {"best_of": 1, "n": 2},
        {"seed": 2**64},
        {"max_tokens": 0},
        {"max_tokens": 10**400},
        {"min_tokens": 17},
        {"logprobs": -1},
        {"logprobs": True},
        {"repetition_penalty": 0},
        {"logit_bias": {100: 1}},
        {"logit_bias": {1: float("nan")}},
        {"logit_bias": {"x": 1}},
        {"stop_token_ids": [100]},
        {"stop": [""]},
        {"stop": 3},
        {"stop": iter(["a"])},
        {"stop": "a", "detokenize": False},
        {"truncate_prompt_tokens": 0},
        {"length_penalty": 2},
        {"early_stopping": "soon", "use_beam_search": True},
        {"top_p": 0.5, "use_beam_search": True},
        {"ignore_eos": "no"},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_value_is_refused_by_name(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        checked(SamplingParams(**options), 100)


def test_an_unknown_parameter_is_refused_with_the_nearest_name():
    with pytest.raises(RequestError, match="did you mean 'temperature'"):
        SamplingParams(temprature=0)
    params = SamplingParams()
    params.max_new_tokens = 5
    with pytest.raises(RequestError, match="did you mean 'max_tokens'"):
        checked(params, 100)


def test_values_are_taken_as_real_callers_give_them():
    params = SamplingParams(top_k=-1.0, best_of=None, stop="a", seed=np.int64(3), logit_bias={"5": 1}, top_p=None)
    clean = checked(pickle.loads(pickle.dumps(params)), 100)
    assert (clean.top_k, clean.stop, clean.seed, clean.logit_bias, clean.top_p) == (0, ["a"], 3, {5: 1.0}, 1.0)
    assert params.stop == "a"
