"""What a checkpoint says reaches the client: its sampling defaults, and the damage in its weights."""

import json
import threading
from contextlib import contextmanager

import openai
import pytest
from core_engine import AsyncLLM
from core_engine.engine.structured.grammar import Grammar
from safetensors.torch import load_file, save_file

from tests.server.serving import CHAT, INPUT, PATIENCE, TEXT, error_of, events, post, sdk_for, server_thread
from tests.tiny import tiny_checkpoint, tiny_tokenizer

DEFAULTS = {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.8}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
[POISON] = tiny_tokenizer().encode("~", add_special_tokens=False)


@contextmanager
def serving(folder, defaults=None, **options):
    if defaults:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, **defaults}))
    with AsyncLLM(folder, kv_cache_memory_bytes=2**22, **options) as llm, server_thread(llm) as client:
        yield client


@pytest.fixture(scope="module")
def opinionated(tmp_path_factory):
    """The weights of `client`, with defaults."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("opinionated"))
    with serving(folder, DEFAULTS | {"do_sample": True, "max_new_tokens": 24}) as client:
        yield client


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """It computes NaN from the token "~" on."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("damaged"))
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = float("nan")
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    with serving(folder) as client:
        yield client


def tokens(client, path, **fields):
    body = INPUT[path] | {"seed": 0, "n": 3, "ignore_eos": True, "return_token_ids": True} | fields
    return [choice["token_ids"] for choice in post(client, path, **body)["choices"]]


@pytest.mark.parametrize("path", INPUT)
def test_the_checkpoints_defaults_fill_what_a_request_leaves_out(client, opinionated, path):
    expected = tokens(client, path, **DEFAULTS, max_tokens=24)
    assert tokens(opinionated, path) == expected != tokens(client, path, max_tokens=24)
    assert tokens(opinionated, path, **dict.fromkeys([*DEFAULTS, "max_tokens"])) == expected


@pytest.mark.parametrize("path", INPUT)
@pytest.mark.parametrize("name", DEFAULTS)
def test_a_stated_field_replaces_its_default_and_no_other(client, opinionated, path, name):
    stated = {name: NEUTRAL[name], "max_tokens": 30}
    assert tokens(opinionated, path, **stated) == tokens(client, path, **DEFAULTS | stated)


def test_a_neutral_foreign_field_turns_a_default_off(client, tmp_path):
    defaults = {"do_sample": False, "repetition_penalty": 1.8, "min_new_tokens": 8}
    with serving(tiny_checkpoint(tmp_path), defaults) as greedy:
        assert tokens(greedy, TEXT) == tokens(client, TEXT, temperature=0, repetition_penalty=1.8, min_tokens=8)
        assert tokens(greedy, TEXT, do_sample=True, repeat_penalty=1, min_new_tokens=0) == tokens(client, TEXT)
        assert tokens(greedy, TEXT, min_new_tokens=0, ignore_eos=False, logit_bias={1: 100}) == [[1]] * 3


def test_a_default_length_gives_way_to_the_context(opinionated):
    assert [len(ids) for ids in tokens(opinionated, TEXT, prompt=[5] * 500, n=1)] == [12]


def test_the_defaults_can_be_turned_off(client, tmp_path):
    with serving(tiny_checkpoint(tmp_path), DEFAULTS | {"max_new_tokens": 3}, generation_config="vllm") as plain:
        assert tokens(plain, TEXT) == tokens(client, TEXT)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"prompt": "a~"}),
        (TEXT, {"prompt": "a~", "stream": True}),
        (TEXT, {"prompt": "a~", "guided_choice": ["yes", "no"]}),
        (TEXT, {"prompt": "a~b", "echo": True, "logprobs": 1, "max_tokens": 0}),
        (TEXT, {"prompt": ["a", "a~"], "guided_choice": ["yes"]}),
        (CHAT, {"messages": [{"role": "user", "content": "~"}]}),
        (CHAT, {"messages": [{"role": "user", "content": "~"}], "guided_choice": ["yes", "no"], "stream": True}),
    ],
)
def test_numbers_that_are_not_finite_are_a_server_error(damaged, path, fields):
    error = error_of(damaged.post(path, json={"max_tokens": 4, "seed": 0} | fields), 500)
    assert (error["code"], error["type"]) == ("not_finite", "server_error")
    assert "weights" in error["message"]


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions
def test_a_stream_that_meets_nan_ends_in_an_error_while_others_go_on(damaged, monkeypatch):
    real, begun = Grammar.accept, threading.Event()

    def accept_once_begun(self, token_id):
        assert begun.wait(PATIENCE)
        real(self, token_id)

    sound = {"temperature": 0, "logit_bias": {POISON: -100}, "max_tokens": 300, "n": 1}
    expected = tokens(damaged, TEXT, **sound)
    monkeypatch.setattr(Grammar, "accept", accept_once_begun)
    other = INPUT[TEXT] | sound | {"ignore_eos": True, "return_token_ids": True, "stream": True}
    with sdk_for(damaged) as sdk:
        try:
            chunks = sdk.completions.create(
                model="tiny", prompt="Hello", stream=True, extra_body={"guided_choice": ["#~ and on"]}
            )
            with damaged.stream("POST", TEXT, json=other) as running:
                begun.set()
                with pytest.raises(openai.APIError, match="not finite") as failure:
                    for chunk in chunks:
                        assert chunk.choices[0].finish_reason is None
                rest = events(running.read().decode())
        finally:
            begun.set()
    assert failure.value.code == "not_finite"
    assert [[id for chunk in rest for id in chunk["choices"][0]["token_ids"]]] == expected
