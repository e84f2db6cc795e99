import json
import typing

import openai
import pytest
from core_engine.server.apis.responses.request import ResponsesRequest
from core_engine.server.apis.responses.store import ResponseStore, Stored
from core_engine.server.apis.turn import Transcript
from core_engine.server.errors import ApiError
from openai.types.responses import response_create_params
from pydantic import BaseModel

from tests.server.dialects import EVERYTHING, SHOWS_EVERYTHING, TIME, UNIT, WEATHER, streamed, whole
from tests.server.serving import CHAT, RESPONSES, error_of, post, sdk_for, server_thread

TOOLS = [{"type": "function", "name": "weather", "parameters": UNIT}, {"type": "function", "name": "time"}]
SHORT = {"input": "Hello", "max_output_tokens": 4, "ignore_eos": True, "seed": 0}


def said(item):
    if item["type"] == "function_call":
        return item["name"], item["arguments"]
    return item["type"], item["content"][0]["text"]


def both_ways(client, **body):
    """The unstreamed response, whose items the stream's deltas and its last event must give too."""
    body = {"input": "Hello", "seed": 0, "max_output_tokens": 300, **body}
    response, events = whole(client, RESPONSES, **body), streamed(client, RESPONSES, **body)
    items = [said(item) for item in response["output"]]
    texts = ["" for event in events if event["type"] == "response.output_item.added"]
    for event in events:
        if "delta" in event:
            texts[event["output_index"]] += event["delta"]
    assert texts == [text for _, text in items]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == events[-1]["response"][
        "output"
    ]
    assert [said(item) for item in events[-1]["response"]["output"]] == items
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{response['status']}")
    return response


def items_of(client, **body):
    return [said(item) for item in both_ways(client, **body)["output"]]


def test_the_text_and_usage_are_those_of_chat_completions(client):
    response = both_ways(client, **SHORT, instructions="Be brief")
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    chat = post(client, CHAT, messages=messages, max_tokens=4, ignore_eos=True, seed=0)
    assert said(*response["output"]) == ("message", chat["choices"][0]["message"]["content"])
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    usage = response["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (chat["usage"]["prompt_tokens"], 4)


def test_reasoning_text_and_calls_are_items(client, model_says):
    model_says(EVERYTHING)
    response = both_ways(client, tools=TOOLS)
    calls = [("weather", '{"unit": "C"}'), ("time", "{}")]
    assert list(map(said, response["output"])) == [("reasoning", "Hm."), ("message", "Wait."), *calls]
    assert {item["status"] for item in response["output"]} == {response["status"]} == {"completed"}
    assert 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] < response["usage"]["output_tokens"]
    assert items_of(client, tools=TOOLS, parallel_tool_calls=False)[2:] == calls[:1]


def test_the_sdk_gathers_a_stream_and_parses_a_format(client, model_says):
    class Flag(BaseModel):
        up: bool

    with sdk_for(client) as sdk:
        assert isinstance(sdk.responses.parse(model="tiny", input="Hi", text_format=Flag).output_parsed, Flag)
        model_says(EVERYTHING)
        with sdk.responses.stream(model="tiny", input="Hello", tools=TOOLS) as stream:
            response = stream.get_final_response()
    assert (response.output_text, [item.name for item in response.output[2:]]) == ("Wait.", ["weather", "time"])


def test_a_call_that_is_cut_off_is_incomplete_and_is_not_continued(client, model_says, prompts):
    model_says(WEATHER)
    length = both_ways(client, tools=TOOLS)["usage"]["output_tokens"]
    response = both_ways(client, tools=TOOLS, max_output_tokens=length - len('"}}\n</tool_call>') - 1)
    assert [response["status"], *(item["status"] for item in response["output"])] == ["incomplete"] * 2
    whole(client, RESPONSES, input="More", max_output_tokens=1, previous_response_id=response["id"])
    assert "weather" not in prompts[-1]


def test_a_reply_of_only_reasoning_ends_with_an_empty_message(client, model_says):
    model_says("<think>Hm.</think>")
    assert items_of(client) == [("reasoning", "Hm."), ("message", "")]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
)
def test_a_chosen_tool_is_called(client, choice):
    tools = [TOOLS[0] | {"parameters": UNIT | {"additionalProperties": False}}, TOOLS[1]]
    [(name, arguments)] = items_of(client, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert name == "weather" and json.loads(arguments) in ({"unit": "C"}, {"unit": "F"})


def test_a_function_keeps_its_namespace(client, model_says, prompts):
    model_says(TIME.replace("time", "clock.time"))
    tools = [{"type": "namespace", "name": "clock", "description": "Ticks", "tools": TOOLS[1:]}]
    [call] = both_ways(client, tools=tools)["output"]
    assert (call["namespace"], call["name"]) == ("clock", "time") and "Ticks" in prompts[-1]
    whole(client, RESPONSES, input=[call], max_output_tokens=1)
    assert "clock.time" in prompts[-1]


def test_a_conversation_gives_one_prompt_however_it_is_sent(llm, model_says, prompts):
    model_says(EVERYTHING)
    with server_thread(llm, chat_template=SHOWS_EVERYTHING) as client:
        first = whole(client, RESPONSES, input="Hello", tools=TOOLS, instructions="Only once")
        hello, calls = {"role": "user", "content": "Hello"}, first["output"][2:]
        results = [{"type": "function_call_output", "call_id": call["call_id"], "output": "12"} for call in calls]
        for body in (
            {"input": results, "previous_response_id": first["id"]},
            {"input": [hello, *first["output"], *results]},
            {"input": [hello, *({"id": item["id"]} for item in first["output"]), *results]},
        ):
            whole(client, RESPONSES, **body, tools=TOOLS, max_output_tokens=1)
        made = [{"id": c["call_id"], "function": {"name": c["name"], "arguments": c["arguments"]}} for c in calls]
        messages = [hello, {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": made}]
        messages += [{"role": "tool", "tool_call_id": call["call_id"], "content": "12"} for call in calls]
        tools = [{"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}} for tool in TOOLS]
        post(client, CHAT, messages=messages, tools=tools, max_tokens=1)
    assert prompts[1:] == [prompts[-1]] * 4
    assert "Only once" in prompts[0] and "Hm.Wait." in prompts[-1]


def test_a_result_under_the_items_id_and_not_its_call_id_is_refused(client, model_says):
    model_says(WEATHER)
    first = whole(client, RESPONSES, input="Hello", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first["output"][-1]["id"], "output": "12"}
    refused = client.post(RESPONSES, json={"input": [result], "previous_response_id": first["id"]})
    assert "give the function_call's call_id" in error_of(refused, 400)["message"]


def test_a_route_that_is_not_there_says_so(client):
    id = whole(client, RESPONSES, **SHORT)["id"]
    assert "does not list" in error_of(client.get(f"{RESPONSES}/{id}/input_items"), 404)["message"]
    assert "base URL ends in /v1" in error_of(client.post("/responses", json=SHORT), 404)["message"]


def test_only_its_own_key_reads_continues_or_deletes_a_response(llm):
    with server_thread(llm, api_keys=("a", "b")) as client, sdk_for(client, "a") as own, sdk_for(client, "b") as other:
        made = own.responses.create(model="tiny", input="Hello", max_output_tokens=2)
        uses = [
            lambda sdk: sdk.responses.retrieve(made.id),
            lambda sdk: sdk.responses.create(input="More", previous_response_id=made.id, max_output_tokens=1),
            lambda sdk: sdk.responses.create(input=[{"id": made.output[0].id}], max_output_tokens=1),
            lambda sdk: sdk.responses.delete(made.id),
        ]
        assert own.responses.retrieve(made.id) == made
        for use in uses:
            with pytest.raises(openai.NotFoundError):
                use(other)
            use(own)
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            uses[1](own)


def test_a_response_says_when_it_is_not_stored(llm, client):
    with server_thread(llm, response_store_bytes=600) as small:
        for server, body in ((client, {"store": False}), (small, {})):
            response = whole(server, RESPONSES, **SHORT, **body)
            assert response["store"] is False
            continued = server.post(RESPONSES, json={**SHORT, "previous_response_id": response["id"]})
            assert error_of(continued, 404)["code"] == "previous_response_not_found"


def test_the_store_drops_the_longest_unused_of_the_same_key():
    stored = Stored(b"{}", b"[]")
    store = ResponseStore(4 * stored.size, num_keys=2)
    for key, id in ((1, "other"), (0, "a"), (0, "b")):
        store.put(key, id, stored)
    store.get(0, "a")
    store.put(0, "c", stored)
    assert [store.has(0, id) for id in "abc"] == [True, False, True] and store.has(1, "other")
    with pytest.raises(ApiError, match="not stored"):
        store.delete(0, "b")


def test_a_failure_after_the_stream_began_fails_the_response(client, model_says):
    model_says(WEATHER.replace('"C"', '"K"'))
    body = {"input": "Hello", "tools": [TOOLS[0] | {"strict": True}]}
    *_, failed, error = streamed(client, RESPONSES, **body)
    assert (failed["type"], error["type"]) == ("response.failed", "error") and "strict" in error["message"]
    assert client.get(f"{RESPONSES}/{failed['response']['id']}").status_code == 404
    with sdk_for(client) as sdk, pytest.raises(openai.APIError, match="strict"):
        list(sdk.responses.create(**body, stream=True))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *[({"tools": [{"type": kind}]}, f"tool {kind!r} is not") for kind in ("web_search", "mcp", "custom", "shell")],
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "beside type"),
        ({"tools": [TOOLS[0], TOOLS[0]]}, "two tools are named 'weather'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "absent"}}, "not among the tools"),
        ({"tool_choice": {"type": "file_search"}}, "give none, auto"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, '{"type": "function", "name": NAME}'),
        ({"input": []}, "input is empty"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": "12"}]}, "set previous_response_id"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": {"C": 12}}]}, "as JSON text"),
        ({"input": [{"type": "web_search_call"}]}, "item 'web_search_call' is not"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file' is not"),
        ({"text": {"format": {"type": "json_schema"}}}, "go together"),
        ({"background": True}, "stream the response"),
        ({"conversation": "conv_1"}, "previous_response_id"),
        ({"truncation": "auto"}, "shorten the input"),
        ({"include": ["message.output_text.logprobs"]}, "gives logprobs"),
        ({"max_output_token": 1}, "did you mean 'max_output_tokens'"),
        ({"max_output_tokens": 9000}, "maximum context length"),
        ({"n": 2}, "n: "),
        ({"tools": TOOLS, "allowed_token_ids": [5], "ignore_eos": False}, "cannot be combined with tools"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, cause):
    assert cause in error_of(client.post(RESPONSES, json=SHORT | fields), 400)["message"]


def test_every_field_of_the_sdk_is_implemented_refused_or_harmless():
    theirs = typing.get_type_hints(response_create_params.ResponseCreateParamsStreaming)
    ours = ResponsesRequest.model_fields, ResponsesRequest.unsupported, ResponsesRequest.harmless
    assert not set(theirs).difference(*ours)


def test_many_pieces_after_a_long_one_make_one_message():
    transcript = Transcript([{"role": "assistant", "content": "x" * 2**23}])
    for _ in range(100_000):  # joined one by one, they would copy 800 GB
        transcript.say("assistant", "y")
    transcript.say("assistant", "")
    transcript.think("Hm.")
    [message] = transcript.messages
    assert message == {"role": "assistant", "content": "x" * 2**23 + "\ny" * 100_000, "reasoning": "Hm."}
