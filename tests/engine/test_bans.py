"""`bad_words` and `allowed_token_ids`, and `beam_search`, which takes the latter too."""

import pytest
import torch
from core_engine import LLM, BeamSearchParams, RequestError, SamplingParams
from transformers import AutoModelForCausalLM

from tests.tiny import EOS, always_guessing

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def reference(llama, llm):
    model, ids = AutoModelForCausalLM.from_pretrained(llama), llm.get_tokenizer().encode(PROMPT)
    return lambda **options: model.generate(torch.tensor([ids]), max_new_tokens=12, **options).tolist()


def tokens(llm, **params):
    [result] = llm.generate(PROMPT, SamplingParams(**{"temperature": 0, "max_tokens": 12, **params}))
    return result.prompt_token_ids + result.outputs[0].token_ids


@pytest.mark.parametrize("options", [{}, always_guessing(4), {"distributed_executor_backend": "mp"}])
def test_a_bad_words_last_token_is_banned_after_its_others_as_in_transformers(llama, reference, options):
    with LLM(llama, max_model_len=64, **options) as llm:
        encode = llm.get_tokenizer().backend_tokenizer.encode
        [first, second], spaced = (encode(word, add_special_tokens=False).ids for word in ("ZQ", " ZQ"))
        bias = {first: 50.0, second: 50.0}
        shared = {"sequence_bias": [[[token], amount] for token, amount in bias.items()]}
        for words, banned in ((["ZQ"], [[first, second], spaced]), (["QZ", "QQ"], [[second, first], [second, second]])):
            assert [tokens(llm, logit_bias=bias, bad_words=words)] == reference(bad_words_ids=banned, **shared)
        assert tokens(llm, logit_bias={first: 50}, bad_words=["ZZ"])[-12::2] == [first] * 6
        assert first not in tokens(llm, logit_bias={first: 50}, bad_words=["ZZ"])[-11::2]
        assert first not in tokens(llm, logit_bias={first: 50}, bad_words=["Z"])


def test_only_allowed_tokens_are_chosen(llm, reference):
    allowed = [31, 32, 200, 319]
    assert [tokens(llm, allowed_token_ids=allowed)] == reference(prefix_allowed_tokens_fn=lambda *_: allowed)
    assert set(tokens(llm, allowed_token_ids=allowed, temperature=50, max_tokens=60, seed=0)[-60:]) == set(allowed)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"bad_words": "word"}, "a list"),
        ({"bad_words": [" "]}, "not blank"),
        ({"allowed_token_ids": []}, "allows nothing"),
        ({"allowed_token_ids": [320]}, "from 0 to 319"),
        ({"allowed_token_ids": [1], "min_tokens": 2}, "ban every one"),
        ({"allowed_token_ids": [5], "structured_outputs": {"regex": "a"}}, "cannot be combined"),
    ],
)
def test_bans_that_cannot_hold_are_refused(llm, params, words):
    with pytest.raises(RequestError, match=words):
        tokens(llm, **params)


def test_beam_search_gives_transformers_beams_with_their_prompt(llm, reference):
    [result] = llm.beam_search([{"prompt": PROMPT}], BeamSearchParams(beam_width=3, max_tokens=12))
    padded = [beam.tokens + [EOS] * (12 - len(beam.logprobs)) for beam in result.sequences]
    assert padded == reference(num_beams=3, num_return_sequences=3)
    for beam in result.sequences:
        chosen = [
            table[token].logprob for table, token in zip(beam.logprobs, beam.tokens[-len(beam.logprobs) :], strict=True)
        ]
        assert beam.text.startswith(PROMPT) and beam.cum_logprob == pytest.approx(sum(chosen))
    with pytest.raises(RequestError, match="beam_width"):
        llm.beam_search(PROMPT, BeamSearchParams(0, 4))


def test_no_progress_bar_is_written_to_a_log(llama, capfd):
    with LLM(llama, max_model_len=64) as llm:
        llm.generate([PROMPT, PROMPT], use_tqdm=True)
    assert [line.partition(":")[0] for line in capfd.readouterr().err.splitlines()] in ([], ["core-engine"])
