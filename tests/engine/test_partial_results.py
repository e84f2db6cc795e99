"""A batch that fails part of the way keeps what it finished."""

import pickle

import pytest
from core_engine import RequestError, SamplingParams

PROMPTS = ["one", "two", "three", "four"]
LONG = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
PAIR = {"type": "array", "items": {"type": "string", "maxLength": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
NOT_COMPILING = SamplingParams(structured_outputs={"regex": "("})


def tokens(results):
    return [result and result.outputs[0].token_ids for result in results]


def test_the_others_finish_and_the_error_carries_their_results(llm):
    one = llm.get_tokenizer().convert_tokens_to_ids("1")
    dead_end = SamplingParams(temperature=0, logit_bias={one: 100}, structured_outputs={"json": PAIR})
    expected = tokens(llm.generate(PROMPTS, LONG, use_tqdm=False))
    with pytest.raises(RequestError, match=r"(?s)^prompts\[1\]: .*2 of 4 finished.*`results`") as failure:
        llm.generate(PROMPTS, [LONG, dead_end, LONG, NOT_COMPILING], use_tqdm=False)

    for error in (failure.value, pickle.loads(pickle.dumps(failure.value))):
        assert tokens(error.results) == [expected[0], None, expected[2], None]
        assert list(error.errors) == [1, 3]
        assert "does not fit its JSON schema" in str(error.errors[1]) and "cannot be compiled" in str(error.errors[3])


def test_a_lone_prompts_error_says_nothing_of_a_batch(llm):
    with pytest.raises(RequestError, match=r"^the structured output cannot be compiled") as failure:
        llm.generate("one", NOT_COMPILING, use_tqdm=False)
    assert failure.value.results == [None] and "finished" not in str(failure.value)


def test_a_batch_that_is_refused_before_it_begins_has_no_results(llm):
    with pytest.raises(RequestError, match=r"prompts\[1\]") as failure:
        llm.generate(["one", {"prompt_token_ids": [-1]}], LONG, use_tqdm=False)
    assert not failure.value.results and not failure.value.errors


def test_ctrl_c_carries_what_had_finished(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    short = SamplingParams(temperature=0, max_tokens=1)
    expected = tokens(llm.generate("two", short, use_tqdm=False))
    monkeypatch.setattr("core_engine.engine.progress.Progress.add", interrupt)
    with pytest.raises(KeyboardInterrupt) as interruption:
        llm.generate(PROMPTS[:2], [LONG, short], use_tqdm=False)
    assert tokens(interruption.value.results) == [None, *expected]
