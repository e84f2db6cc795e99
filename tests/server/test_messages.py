import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from core_engine.server.apis.messages.request import MessagesRequest

from tests.server.dialects import EVERYTHING, SHOWS_EVERYTHING, UNIT, WEATHER, anthropic_for, streamed, whole
from tests.server.serving import CHAT, MESSAGES, post, server_thread

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [
    {"name": "weather", "input_schema": UNIT | {"additionalProperties": False}},
    {"name": "time", "input_schema": {"type": "object"}},
]


def said(block):
    return (block["name"], block["input"]) if block["type"] == "tool_use" else (block["type"], block[block["type"]])


def both_ways(client, **body):
    """The unstreamed message. The SDK must gather the same from the stream, whose events must have its types."""
    body = {"model": "tiny", "messages": HELLO, "seed": 0, "max_tokens": 300, **body}
    message, events = whole(client, MESSAGES, **body), streamed(client, MESSAGES, **body)
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
    with (
        anthropic_for(client) as sdk,
        sdk.messages.stream(model="", messages=[], max_tokens=1, extra_body=body) as live,
    ):
        gathered = live.get_final_message().model_dump()
    assert list(map(said, gathered["content"])) == list(map(said, message["content"]))
    assert [gathered[name] for name in ("stop_reason", "stop_sequence")] == [
        message["stop_reason"],
        message["stop_sequence"],
    ]
    assert gathered["usage"]["output_tokens"] == message["usage"]["output_tokens"]
    return message


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["type"] == "error"
    return ErrorResponse.model_validate_json(response.text, strict=True).error


def test_the_text_and_usage_are_those_of_chat_completions(client):
    system, short = "Be brief, as brief as you can be", {"max_tokens": 4, "ignore_eos": True, "seed": 0}
    chat = post(client, CHAT, messages=[{"role": "system", "content": system}, *HELLO], **short)
    blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    message = both_ways(client, system=blocks, **short)
    assert said(*message["content"]) == ("text", chat["choices"][0]["message"]["content"])
    usage, length = message["usage"], chat["usage"]["prompt_tokens"]
    assert (message["stop_reason"], usage["output_tokens"]) == ("max_tokens", 4)
    assert usage["cache_read_input_tokens"] == length - usage["input_tokens"] > 0


def test_count_tokens_counts_the_prompt_with_its_tools(client):
    body = {"model": "tiny", "messages": HELLO, "system": "Be brief", "tools": TOOLS}
    usage = whole(client, MESSAGES, **body, max_tokens=1)["usage"]
    with anthropic_for(client) as sdk:
        counted = sdk.messages.count_tokens(**body).input_tokens
        assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"]
        assert sdk.messages.count_tokens(**body | {"system": "~" * 9000}).input_tokens > 9000


def test_thinking_text_and_calls_are_blocks(client, model_says):
    model_says(EVERYTHING)
    message = both_ways(client, tools=TOOLS)
    calls = [("weather", {"unit": "C"}), ("time", {})]
    assert list(map(said, message["content"])) == [("thinking", "Hm."), ("text", "Wait."), *calls]
    assert message["stop_reason"] == "tool_use"
    one = both_ways(client, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert list(map(said, one["content"][2:])) == calls[:1]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_turn_that_is_sent_back_gives_the_prompt_of_chat_completions(llm, model_says, prompts, display):
    model_says(EVERYTHING)
    with server_thread(llm, chat_template=SHOWS_EVERYTHING) as client:
        blocks = both_ways(client, tools=TOOLS, thinking={"type": "adaptive", "display": display})["content"]
        assert blocks[0]["thinking"] == ("" if display == "omitted" else "Hm.")
        weather, time = blocks[2:]
        results = [
            {"type": "tool_result", "tool_use_id": weather["id"], "content": [{"type": "text", "text": "12"}]},
            {"type": "tool_result", "tool_use_id": time["id"], "content": "no clock", "is_error": True},
            {"type": "text", "text": "Go on"},
        ]
        turns = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        whole(client, MESSAGES, messages=turns, tools=TOOLS, max_tokens=1)
        calls = [{"id": use["id"], "function": {"name": use["name"], "arguments": use["input"]}} for use in blocks[2:]]
        messages = [
            *HELLO,
            {"role": "assistant", "reasoning": "Hm.", "content": "Wait.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": weather["id"], "content": "12"},
            {"role": "tool", "tool_call_id": time["id"], "content": "Error: no clock"},
            {"role": "user", "content": "Go on"},
        ]
        tools = [{"type": "function", "function": {"name": t["name"], "parameters": t["input_schema"]}} for t in TOOLS]
        post(client, CHAT, messages=messages, tools=tools, max_tokens=1)
    assert prompts[-2] == prompts[-1] and "Hm.Wait." in prompts[-1]


def test_each_ending_has_its_stop_reason(client, model_says):
    nearly_full = [{"role": "user", "content": "~" * 8170}]
    full = whole(client, MESSAGES, messages=nearly_full, max_tokens=32000, ignore_eos=True)
    assert full["stop_reason"] == "model_context_window_exceeded"
    model_says("one two three")
    assert both_ways(client)["stop_reason"] == "end_turn"
    stopped = both_ways(client, stop_sequences=["two"])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "two")
    assert said(*stopped["content"]) == ("text", "one ")


def test_a_call_that_is_cut_off_is_left_out(client, model_says):
    model_says(WEATHER)
    length = both_ways(client, tools=TOOLS)["usage"]["output_tokens"]
    message = whole(client, MESSAGES, messages=HELLO, tools=TOOLS, max_tokens=length - len('"}}\n</tool_call>') - 1)
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")


@pytest.mark.parametrize("choice", [{"type": "tool", "name": "weather"}, {"type": "any"}])
def test_a_chosen_tool_is_called(client, choice):
    message = both_ways(client, tools=TOOLS[:1], tool_choice=choice | {"disable_parallel_tool_use": True})
    assert said(*message["content"]) in [("weather", {"unit": unit}) for unit in "CF"]


def test_an_output_format_is_enforced(client):
    form = {"type": "json_schema", "schema": TOOLS[0]["input_schema"]}
    assert json.loads(both_ways(client, output_config={"format": form})["content"][0]["text"])["unit"] in ("C", "F")


def test_the_prompt_follows_prefills_deferred_tools_and_the_thinking_switch(llm, prompts):
    template = "{{ enable_thinking }}{% for m in messages %}|{{ m.content }}.{% endfor %}"
    with server_thread(llm, chat_template=template) as client:

        def prompt(**body):
            whole(client, MESSAGES, **{"messages": HELLO, "max_tokens": 1} | body)
            return prompts[-1]

        assert prompt(messages=[*HELLO, *HELLO, {"role": "assistant", "content": "Well"}]) == "|Hello\nHello.|Well"
        assert prompt(thinking={"type": "disabled"}) == "False|Hello."
        billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
        assert prompt(system=[billing, {"type": "text", "text": "Be"}]) == "|Be.|Hello."
        tools = [TOOLS[0] | {"description": "Forecasts", "defer_loading": True}, TOOLS[1]]
        found = {
            "type": "tool_result",
            "tool_use_id": "1",
            "content": [{"type": "tool_reference", "tool_name": "weather"}],
        }
        assert "Forecasts" not in prompt(tools=tools)
        search = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "time", "input": {}}]}
        assert "Forecasts" in prompt(tools=tools, messages=[*HELLO, search, {"role": "user", "content": [found]}])


def test_the_sdks_tool_runner_goes_on_without_the_thread_that_it_asks_for(client, model_says, prompts):
    @anthropic.beta_tool
    def weather(unit: str) -> str:
        return f"12 {unit}"

    model_says(WEATHER)
    with anthropic_for(client) as sdk:
        task = {"model": "tiny", "max_tokens": 300, "messages": HELLO, "tools": [weather]}
        sdk.beta.messages.tool_runner(**task, max_iterations=2).until_done()
    assert len(prompts) == 2 and "Hello" in prompts[1] and "12 C" in prompts[1]


def test_the_key_may_come_as_x_api_key(llm):
    body = {"model": "tiny", "messages": HELLO}
    with server_thread(llm, api_keys=("a",)) as client, anthropic_for(client, "a") as sdk:
        assert sdk.messages.create(**body, max_tokens=1).usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError):
            sdk.with_options(api_key="b").messages.count_tokens(**body)
        assert error_of(client.post(MESSAGES, json=body), 401).type == "authentication_error"


def test_thinking_ends_at_its_budget(llm):
    with server_thread(llm, chat_template="{{ messages[0].content }}<think>\n") as client:
        thinking, text = both_ways(client, thinking={"type": "enabled", "budget_tokens": 3}, max_tokens=30)["content"]
        unbounded = both_ways(client, max_tokens=30)["content"]
    assert (thinking["type"], text["type"]) == ("thinking", "text")
    assert [block["type"] for block in unbounded] == ["thinking"]


def test_errors_have_this_apis_shape(client, model_says):
    body = {"messages": HELLO, "max_tokens": 300}
    assert error_of(client.post(MESSAGES, json=body | {"model": "absent"}), 404).type == "not_found_error"
    assert error_of(client.post(f"{MESSAGES}/batches", json={}), 404).type == "not_found_error"
    too_long = client.post(MESSAGES, json=body | {"system": "~" * 9000})
    assert error_of(too_long, 400).message.startswith("prompt is too long")
    model_says(WEATHER.replace('"C"', '"K"'))
    last = streamed(client, MESSAGES, **body, tools=[TOOLS[0] | {"strict": True}])[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "invalid_request_error")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not supported"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "OpenAI's form"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}]}, "tool_use first"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is not supported"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "go together"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "'document' is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "with the role assistant"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"messages": []}, "messages"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "edits no conversation"),
        ({"thread": {"type": "create"}}, "send the whole conversation"),
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"temprature": 1}, "did you mean 'temperature'"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, cause):
    error = error_of(client.post(MESSAGES, json={"messages": HELLO, "max_tokens": 1} | fields), 400)
    assert error.type == "invalid_request_error" and cause in error.message


@pytest.mark.parametrize("params", [message_create_params, beta_params])
def test_every_field_of_the_sdk_is_implemented_refused_or_harmless(params):
    ours = MessagesRequest.model_fields, MessagesRequest.unsupported, MessagesRequest.harmless
    headers, other_names = ["betas"], ["stop_sequences"]
    assert not set(params.MessageCreateParamsStreaming.__annotations__).difference(*ours, headers, other_names)
