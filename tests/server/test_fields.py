"""A field that would change the answer is obeyed or refused, never ignored."""

import json
import re
import string

import openai
import pytest
from core_engine.chat import messages
from core_engine.server.apis import protocol
from openai.types import chat, completion_create_params, shared_params

from tests.server.serving import CHAT, INPUT, TEXT, error_of, post, sdk_for, server_thread, stream, streamed_texts

SHORT = {"max_tokens": 4, "seed": 0}
FUNCTION = {"name": "f", "parameters": {"type": "object"}}

# For each field: a value that asks for something, and one that asks for nothing.
UNSUPPORTED = {
    "audio": ({"voice": "ash", "format": "wav"}, None),
    "function_call": ({"name": "f"}, "none"),
    "functions": ([FUNCTION], []),
    "modalities": (["text", "audio"], ["text"]),
    "moderation": ({"model": "any"}, None),
    "suffix": ("end", ""),
    "verbosity": ("low", "medium"),
    "web_search_options": ({}, None),
    "chat_template": ("{{ 1 }}", ""),
    "documents": ([{"text": "a"}], []),
    "ec_transfer_params": ({"a": 1}, {}),
    "guided_whitespace_pattern": (" ?", ""),
    "kv_transfer_params": ({"do_remote_decode": True}, {}),
    "logits_processors": (["mine.ban"], []),
    "logprob_token_ids": ([5], []),
    "prompt_embeds": ("AAAA", None),
    "repetition_detection": ({"min_count": 2}, None),
    "return_prompt_text": (True, False),
    "return_token_offsets": (True, False),
    "return_weight_versions": (True, False),
    "structural_tag": ("{}", ""),
    "truncation_side": ("right", "left"),
    "vllm_xargs": ({"a": 1}, {}),
    "watermarking": (True, False),
    "adaptive_target": (0.5, -1.0),
    "dry_multiplier": (0.8, 0.0),
    "dynatemp_range": (0.5, 0.0),
    "grammar_lazy": (True, False),
    "grammar_triggers": ([{"type": 1, "value": "a"}], []),
    "image_data": ([{"id": 1, "data": "AAAA"}], []),
    "images": (["AAAA"], []),
    "multi_modal_data": ({"image": "AAAA"}, {}),
    "media_io_kwargs": ({"image": {"rgba_background_color": [0, 0, 0]}}, {}),
    "mm_processor_kwargs": ({"max_pixels": 1}, {}),
    "lora": ([{"id": 0, "scale": 1}], []),
    "min_keep": (5, 0),
    "mirostat": (2, 0),
    "n_cmpl": (2, 1),
    "n_indent": (4, 0),
    "n_probs": (5, 0),
    "post_sampling_probs": (True, False),
    "preserved_tokens": (["</s>"], []),
    "reasoning_budget_tokens": (0, -1),
    "reasoning_control": (True, False),
    "reasoning_format": ("none", "auto"),
    "response_fields": (["content"], []),
    "return_tokens": (True, False),
    "samplers": (["top_k"], []),
    "t_max_predict_ms": (100, -1),
    "tfs_z": (0.9, 1.0),
    "thinking_budget_tokens": (0, -1),
    "top_n_sigma": (1.0, -1.0),
    "typical_p": (0.9, 1.0),
    "xtc_probability": (0.5, 0.0),
    "extra_body": ({"top_k": 1}, {}),
    "no_repeat_ngram_size": (2, 0),
    "num_beams": (4, 1),
    "num_return_sequences": (2, 1),
    **dict.fromkeys(["sampling_params", "generation_config", "options", "parameters"], ({"top_k": 1}, {})),
    **dict.fromkeys(["system", "system_prompt", "instructions", "generation_prompt", "lora_path"], ("a", "")),
    **dict.fromkeys(["regex", "ebnf", "format"], ("json", "")),
    "choice": (["a"], []),
    "schema": ({"type": "null"}, {}),
    "guided_decoding": ({"choice": ["a"]}, {}),
    "lora_request": ({"lora_name": "a"}, None),
    "detokenize": (False, True),
    "bad_words_ids": ([[5]], []),
    "eos_token_id": (5, None),
    "max_length": (9, None),
    "top_a": (0.5, 0),
    "typ_p": (0.5, 1),
}


@pytest.fixture
def foreign_fields():
    from core_engine.server import foreign_fields

    return foreign_fields


def texts(client, path, **fields):
    choices = post(client, path, **INPUT[path] | fields)["choices"]
    return [choice["text"] if path == TEXT else choice["message"]["content"] for choice in choices]


def refusal(client, path, **fields):
    return error_of(client.post(path, json=INPUT[path] | SHORT | fields), 400)["message"]


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_field_is_refused_with_a_remedy(client, name):
    for path in INPUT:
        assert re.search(rf"\b{name} is not supported: \w+ \w+", refusal(client, path, **{name: UNSUPPORTED[name][0]}))


def test_every_unsupported_field_is_tried_here(foreign_fields):
    assert UNSUPPORTED.keys() == foreign_fields.UNSUPPORTED.keys()


@pytest.mark.parametrize("path", INPUT)
def test_unsupported_fields_pass_at_their_neutral_values(client, path):
    neutral = {name: value for name, (_, value) in UNSUPPORTED.items()}
    assert texts(client, path, **SHORT, **neutral) == texts(client, path, **SHORT)


@pytest.mark.parametrize("path", INPUT)
def test_harmless_fields_and_a_clients_own_change_nothing(client, foreign_fields, path):
    others = dict.fromkeys([*foreign_fields.HARMLESS, "trace_id", "speed", "tenant", "session"], 1)
    assert texts(client, path, **SHORT, **others) == texts(client, path, **SHORT)


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("temprature", "temperature"),
        ("max_token", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("topP", "top_p"),
        ("Seed", "seed"),
        ("structured_output", "structured_outputs"),
    ],
)
def test_a_near_miss_is_refused_with_the_field_that_was_meant(client, slip, meant):
    for path in INPUT:
        assert f"did you mean {meant!r}" in refusal(client, path, **{slip: 1})


def test_tokenize_refuses_a_near_miss_and_takes_a_whole_chat_request(client):
    response = client.post("/tokenize", json={"prompt": "a", "add_special_token": False})
    assert "did you mean 'add_special_tokens'" in error_of(response, 400)["message"]
    for_generation = dict.fromkeys(protocol.ChatRequest.model_fields.keys() - protocol.TokenizeRequest.model_fields, 1)
    assert post(client, "/tokenize", **INPUT[CHAT], **for_generation) == post(client, "/tokenize", **INPUT[CHAT])


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (TEXT, {"tools": [{"function": FUNCTION}]}, "tools is not supported on this route; it is a field of /v1/chat/"),
        (TEXT, {"top_logprobs": 2}, "a field of /v1/chat/completions"),
        (TEXT, INPUT[CHAT], "a field of /v1/chat/completions"),
        (CHAT, INPUT[TEXT], "a field of /v1/completions"),
        (CHAT, {"reasoning": {"effort": "none"}}, "use reasoning_effort"),
        (CHAT, {"think": False}, "use reasoning_effort"),
        (CHAT, {"think": "low"}, "use reasoning_effort"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "penalties count the whole text"),
        (CHAT, {"stop": "a", "stop_sequences": ["b"]}, "stop_sequences contradicts stop"),
        (CHAT, {"guided_json": {"name": "x", "schema": {"type": "null"}}}, "give what is under 'schema'"),
        (
            CHAT,
            {"tools": [{"function": FUNCTION | {"parameters": {"a": {}}}}], "tool_choice": "required"},
            "no keyword",
        ),
        (CHAT, {"response_format": {"type": "text", "schema": {"type": "integer"}}}, "takes no schema"),
        (CHAT, {"response_format": {"type": "json_object", "regex": "a"}}, "regex"),
        (CHAT, {"structured_outputs": {"json_object": True, "whitespace_pattern": ""}}, "whitespace_pattern"),
        (CHAT, {"grammar": 'root ::= "a"', "json_schema": {}}, "one kind"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]}, "image_url parts"),
        (CHAT, {"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, "continue_final_message"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "use tool_calls"),
        (CHAT, {"tools": [{"function": FUNCTION, "strict": True}]}, "inside function"),
        (CHAT, {"tools": [{"function": {"name": "f", "input_schema": {"type": "object"}}}]}, "use parameters"),
        (CHAT, {"tools": [{"function": {"name": "f", "paramaters": {}}}]}, "did you mean 'parameters'"),
    ],
)
def test_a_field_in_the_wrong_place_is_refused(client, path, fields, cause):
    assert cause in refusal(client, path, **fields)


def test_every_field_of_openais_sdk_is_implemented_refused_or_harmless(foreign_fields):
    def unaccounted(theirs, ours, *others):
        names = {field.alias or name for name, field in ours.model_fields.items()}
        return set(theirs.__annotations__).difference(names, *others)

    listed = foreign_fields.UNSUPPORTED, foreign_fields.HARMLESS
    assert not unaccounted(
        completion_create_params.CompletionCreateParamsStreaming, protocol.CompletionRequest, *listed
    )
    assert not unaccounted(chat.completion_create_params.CompletionCreateParamsStreaming, protocol.ChatRequest, *listed)
    assert not unaccounted(chat.ChatCompletionStreamOptionsParam, protocol.StreamOptions, ["include_obfuscation"])
    assert not unaccounted(chat.ChatCompletionToolParam, protocol.Tool)
    assert not unaccounted(shared_params.FunctionDefinition, protocol.Function)
    assert not unaccounted(shared_params.ResponseFormatJSONSchema, protocol.ResponseFormat)
    for_the_template = "name", "tool_call_id"
    for message in chat.ChatCompletionMessageParam.__args__:
        assert not unaccounted(message, protocol.Message, messages.UNSUPPORTED_IN_MESSAGES, for_the_template)


def test_the_sdk_raises_a_refusal_with_its_remedy(client):
    with sdk_for(client) as sdk, pytest.raises(openai.BadRequestError, match="ask for the length in a message"):
        sdk.chat.completions.create(model="tiny", **INPUT[CHAT], **SHORT, verbosity="low")


@pytest.mark.parametrize("path", INPUT)
@pytest.mark.parametrize(
    "constraint",
    [
        {"grammar": 'root ::= "{" key ":" [1] "}"\nkey ::= "\\"a\\""'},
        {"json_schema": {"const": {"a": 1}}},
        {"json_schema": {"const": {"a": 1}}, "grammar": "", "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_object", "schema": {"const": {"a": 1}}}},
        {"response_format": {"type": "json_schema", "schema": {"const": {"a": 1}}}},
    ],
)
def test_llama_cpps_constraints_are_enforced(client, path, constraint):
    body = {"seed": 0, "max_tokens": 20, **constraint}
    [text] = texts(client, path, **body)
    assert json.loads(text) == {"a": 1}
    assert streamed_texts(stream(client, path, **INPUT[path], **body)) == [text]


@pytest.mark.parametrize("path", INPUT)
@pytest.mark.parametrize(
    ("limits", "tokens"),
    [
        ({"n_predict": 3}, 3),
        ({"max_completion_tokens": 20}, 20),
        ({"n_predict": -1}, 30),
        ({"num_predict": -1}, 30),
        ({"max_new_tokens": 3, "max_tokens": 3}, 3),
        ({"max_output_tokens": 3, "num_predict": 4}, 3),
        ({"n_predict": -1, "max_tokens": 3}, 3),
        ({"max_completion_tokens": 20, "max_tokens": 3}, 3),
    ],
)
def test_every_stated_limit_on_tokens_holds(client, path, limits, tokens):
    answer = post(client, path, **INPUT[path], **limits, seed=0, guided_regex="~{29}")
    assert answer["usage"]["completion_tokens"] == tokens


@pytest.mark.parametrize("path", INPUT)
def test_a_seed_of_minus_one_is_no_seed(client, path):
    body = {"seed": -1, "temperature": 50, "max_tokens": 12, "ignore_eos": True}
    assert texts(client, path, **body) != texts(client, path, **body)


@pytest.mark.parametrize("path", INPUT)
def test_a_top_p_of_zero_is_greedy(client, path):
    greedy = texts(client, path, max_tokens=8, temperature=0)
    assert texts(client, path, max_tokens=8, temperature=2, top_p=0, n=2, seed=0) == greedy * 2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"do_sample": False}, {"temperature": 0}),
        ({"do_sample": False, "temperature": 0}, {"temperature": 0}),
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"repeat_penalty": 1.0, "repeat_last_n": 64}, {}),
        ({"stop_sequences": list(string.ascii_letters)}, {"stop": list(string.ascii_letters)}),
        ({"stop_strings": ["a"], "stop": "a"}, {"stop": "a"}),
        ({"samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"]}, {}),
        ({"function_call": "auto", "reasoning": {}, "stop": ""}, {}),
    ],
)
def test_another_librarys_name_for_what_the_server_does_is_obeyed(client, theirs, ours):
    assert texts(client, CHAT, **SHORT, **theirs) == texts(client, CHAT, **SHORT, **ours)


def test_enable_thinking_reaches_the_template(llm):
    with server_thread(llm, chat_template="{{ messages[0].content }}{{ enable_thinking }}") as client:
        tokens = post(client, "/tokenize", **INPUT[CHAT], enable_thinking=False)["tokens"]
    assert llm.get_tokenizer().decode(tokens) == "HelloFalse"


def test_an_unknown_route_names_those_that_generate(client):
    assert "/v1/chat/completions" in error_of(client.post("/v1/assistants", json={}), 404)["message"]
