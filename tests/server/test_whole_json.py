"""JSON that misses its schema, or that a stop cuts short, is an error and never a success."""

import json

import openai
import pytest

from tests.server.serving import CHAT, INPUT, TEXT, error_of, events, post, sdk_for

UNIT = {"properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
TOOLS = [
    {"type": "function", "function": {"name": "strict", "parameters": UNIT, "strict": True}},
    {"type": "function", "function": {"name": "lax", "parameters": UNIT}},
]
ASK = {**INPUT[CHAT], "tools": TOOLS, "seed": 0, "max_tokens": 300}


def calls(*pairs):
    return "".join(f'<tool_call>{{"name": "{name}", "arguments": {text}}}</tool_call>' for name, text in pairs)


def failure(client, path, **body):
    """The message, which a stream gives too, in place of a finish reason."""
    message = error_of(client.post(path, json=body), 400)["message"]
    streamed = client.post(path, json=body | {"stream": True})
    # It has a status of its own if it comes before the first chunk is sent.
    *chunks, last = events(streamed.text) if streamed.status_code == 200 else [streamed.json()]
    assert last["error"]["message"] == message
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    return message


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (calls(("strict", '{"unit": "K"}')), "enum fails at $.unit"),
        (calls(("strict", "{}")), "required"),
        (calls(("strict", '{"unit": "C", "more": 1}')), "'more' is not allowed"),
        (calls(("strict", "{unit: C}")), "cannot be read as JSON"),
        (calls(("strict", '{"unit": "C"}'), ("lax", "{}"), ("strict", '{"unit": 1}')), "enum"),
        ('<tool_call>{"name": "strict", "arguments": {"unit": "C', "cannot be read as JSON"),
    ],
)
def test_a_chosen_call_that_misses_a_strict_schema_is_an_error(client, model_says, reply, cause):
    model_says(reply)
    message = failure(client, CHAT, **ASK)
    assert "strict function 'strict'" in message and cause in message


def test_only_strict_functions_are_checked_and_each_choice_apart(client, model_says):
    model_says(calls(("strict", '{"unit": "C"}'), ("lax", '{"unit": "K"}')))
    with sdk_for(client) as sdk, sdk.chat.completions.stream(model="tiny", n=2, **ASK) as stream:
        streamed = stream.get_final_completion().model_dump()
    for choice in post(client, CHAT, n=2, **ASK)["choices"] + streamed["choices"]:
        units = [json.loads(call["function"]["arguments"])["unit"] for call in choice["message"]["tool_calls"]]
        assert (units, choice["finish_reason"]) == (["C", "K"], "tool_calls")


def test_the_sdk_raises_a_strict_miss_from_a_stream(client, model_says):
    model_says(calls(("strict", '{"unit": "K"}')))
    with sdk_for(client) as sdk, pytest.raises(openai.APIError, match="do not fit"):
        list(sdk.chat.completions.create(model="tiny", stream=True, **ASK))


def test_a_strict_call_that_runs_out_of_tokens_says_so(client, model_says):
    model_says(calls(("strict", '{"unit": "' + "~" * 100 + '"}')))
    [choice] = post(client, CHAT, **ASK | {"max_tokens": 80})["choices"]
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("length", 1)


def test_a_strict_schema_that_cannot_be_checked_is_refused(client):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"$dynamicRef": "#a"}}}}
    assert "cannot be enforced" in failure(client, CHAT, **ASK | {"tools": [{"function": function}], "max_tokens": 1})


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"guided_json": {"const": {"unit": "C"}}}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": {"unit": "C"}}}}}),
    ],
)
def test_a_stop_string_that_cuts_json_short_is_an_error(client, path, fields):
    body = INPUT[path] | fields | {"seed": 0, "max_tokens": 100, "stop": "unit"}
    assert "the stop 'unit' cut the structured output short" in failure(client, path, **body)


def test_a_stop_token_that_cuts_json_short_is_an_error(client, llm):
    brace = llm.get_tokenizer().encode("}", add_special_tokens=False)
    body = {"guided_json": {"const": {"a": 1}}, "stop_token_ids": brace, "seed": 0}
    assert "cut the structured output short" in failure(client, TEXT, **INPUT[TEXT], **body)


def test_a_stop_string_does_not_end_a_call_and_a_stop_token_that_does_is_an_error(client, llm):
    body = ASK | {"tool_choice": "required", "parallel_tool_calls": False}
    assert post(client, CHAT, **body, stop="unit")["choices"][0]["finish_reason"] == "tool_calls"
    brace = llm.get_tokenizer().encode("}", add_special_tokens=False)
    assert "cut a tool call short" in failure(client, CHAT, **body, stop_token_ids=brace)


def test_a_stop_string_outside_the_json_does_no_harm(client, model_says):
    [choice] = post(client, TEXT, **INPUT[TEXT], guided_json={"const": {"a": 1}}, stop="\n", seed=0)["choices"]
    assert (json.loads(choice["text"]), choice["finish_reason"]) == ({"a": 1}, "stop")
    model_says(calls(("strict", '{"unit": "C"}')))
    assert post(client, CHAT, **ASK, stop="</tool_call>")["choices"][0]["finish_reason"] == "tool_calls"
