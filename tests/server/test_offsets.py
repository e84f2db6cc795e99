"""Each `text_offset` of a completion points at its token. The tiny tokenizer spells é and 😀 by the byte."""

import time

import pytest
from core_engine.engine.structured.grammar import Grammar

from tests.server.serving import TEXT, post, stream, streamed_texts
from tests.tiny import BOS, EOS


def text_and_offsets(client, **body):
    """Streaming must change neither them nor the other logprobs."""
    body = {"prompt": "#", "seed": 0, "max_tokens": 30, "logprobs": 0, **body}
    [choice] = post(client, TEXT, **body)["choices"]
    chunks = stream(client, TEXT, **body)
    assert streamed_texts(chunks) == [choice["text"]]
    for name in ("tokens", "text_offset"):
        assert [item for chunk in chunks for item in chunk["choices"][0]["logprobs"][name]] == choice["logprobs"][name]
    return choice["text"], choice["logprobs"]["text_offset"]


@pytest.fixture(autouse=True)
def a_chunk_for_each_token(monkeypatch):
    """A pause between tokens lets the stream send each alone. The right answer does not depend on it."""
    real = Grammar.accept
    monkeypatch.setattr(Grammar, "accept", lambda *arguments: (time.sleep(0.005), real(*arguments)))


@pytest.mark.parametrize(
    ("fields", "text", "offsets"),
    [
        ({"guided_grammar": 'start: "#" <s> <s> "@"'}, "#@", [0, 1, 1, 1, 2]),
        ({"guided_grammar": 'start: "#" <s> "@"', "skip_special_tokens": False}, "#<s>@", [0, 1, 4, 5]),
        ({"guided_choice": ["é😀#"]}, "é😀#", [0, 0, 1, 1, 1, 1, 2, 3]),
        ({"guided_choice": ["#😀"], "max_tokens": 3}, "#\ufffd", [0, 1, 1]),
        ({"guided_choice": ["é#"], "return_tokens_as_token_ids": True}, "é#", [0, 0, 1, 2]),
        ({"guided_choice": ["é", "é#@~%"], "stop": "#@~", "logit_bias": {EOS: -100}}, "é", [0, 0, 1, 1, 1]),
        ({"guided_choice": ["é#@~"], "stop": "#@~", "include_stop_str_in_output": True}, "é#@~", [0, 0, 1, 2, 3]),
        ({"guided_choice": ["é#@%"], "stop": "#@~"}, "é#@%", [0, 0, 1, 2, 3, 4]),
    ],
)
def test_offsets_follow_the_text_that_is_returned(client, fields, text, offsets):
    assert text_and_offsets(client, **fields) == (text, offsets)


def test_bytes_that_make_no_character_each_have_their_own_place(client, llm):
    for byte in llm.get_tokenizer().encode("é", add_special_tokens=False):
        assert text_and_offsets(client, logit_bias={byte: 100}, max_tokens=3) == ("\ufffd" * 3, [0, 1, 2])


@pytest.mark.parametrize(
    ("fields", "text", "offsets"),
    [
        ({"prompt": "é#"}, "é#é", [0, 0, 0, 1, 2, 2, 3]),
        ({"prompt": "é#", "add_special_tokens": False}, "é#é", [0, 0, 1, 2, 2, 3]),
        ({"prompt": "#</s>@"}, "#</s>@é", [0, 0, 1, 5, 6, 6, 7]),
        ({"prompt": "@é#", "truncate_prompt_tokens": 3}, "é#é", [0, 0, 1, 2, 2, 3]),
    ],
)
def test_offsets_run_through_an_echoed_text(client, fields, text, offsets):
    assert text_and_offsets(client, echo=True, guided_choice=["é"], **fields) == (text, offsets)


@pytest.mark.parametrize(("prompt", "offsets"), [("#@", [0, 3, 4, 5, 5, 6]), ("é#", [0, 3, 3, 4, 5, 5, 6])])
def test_offsets_run_through_echoed_ids(client, llm, prompt, offsets):
    ids = [BOS, *llm.get_tokenizer().encode(prompt, add_special_tokens=False)]
    assert text_and_offsets(client, prompt=ids, echo=True, guided_choice=["é"]) == (f"<s>{prompt}é", offsets)


def test_each_choice_has_offsets_of_its_own(client):
    body = {"prompt": ["#", "é@"], "n": 2, "echo": True, "logprobs": 0, "seed": 0, "guided_choice": ["é"]}
    offsets = [choice["logprobs"]["text_offset"] for choice in post(client, TEXT, **body)["choices"]]
    assert offsets == [[0, 0, 1, 1, 2]] * 2 + [[0, 0, 0, 1, 2, 2, 3]] * 2
