import threading

import pytest
from core_engine import LLM, SamplingParams
from core_engine.engine.structured import masks
from core_engine.engine.structured.grammar import Grammar

from tests.engine.test_same_bits import bits
from tests.tiny import always_guessing, tiny_checkpoint

GRAMMARS = [
    {"regex": "(one two [ab] three, ){6}[0-9]"},
    {"json": {"type": "array", "items": {"enum": ["the quick brown fox", "the quick dog", 12]}, "minItems": 6}},
]
PARAMS = [
    SamplingParams(seed=1, n=2, max_tokens=70, logprobs=2, temperature=heat, structured_outputs=grammar)
    for grammar in GRAMMARS
    for heat in (0.01, 1)
]
PROMPTS = ["Hello world"] * len(PARAMS)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("llama"))
    with LLM(folder, prompt_lookup_tokens=0, logprobs_mode="processed_logprobs") as llm:
        return folder, bits(llm.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_guesses_are_verified_under_the_masks_that_would_follow_them(plain, method, monkeypatch):
    monkeypatch.setattr(masks, "_PATIENCE_WITH_GUESSES", 60)
    folder, expected = plain
    with LLM(folder, logprobs_mode="processed_logprobs", **always_guessing(5, method, model=folder)) as llm:
        assert bits(llm.generate(PROMPTS, PARAMS)) == expected
        assert llm.engine.stats().accepted_tokens > 50


def test_a_grammar_that_is_slow_to_read_guesses_holds_up_no_step(plain, monkeypatch):
    (folder, expected), mask, done, held = plain, Grammar.mask, threading.Event(), []

    def stuck_on_guesses(grammar):
        if threading.current_thread().name.startswith("core-engine-guess"):
            held.append(grammar)
            done.wait()
        return mask(grammar)

    monkeypatch.setattr(Grammar, "mask", stuck_on_guesses)
    with LLM(folder, logprobs_mode="processed_logprobs", **always_guessing(5)) as llm:
        try:
            assert bits(llm.generate(PROMPTS, PARAMS)) == expected
        finally:
            done.set()
        assert len(held) == 1 and not llm.engine.stats().guessed_tokens
