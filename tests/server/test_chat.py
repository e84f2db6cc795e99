import json

import pytest
from core_engine import AsyncLLM
from core_engine.engine.structured.grammar import GrammarCompiler
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.serving import post, server_thread, stream, streamed_texts
from tests.tiny import VOCAB_SIZE, tiny_checkpoint, tiny_tokenizer

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
UNIT = {"$defs": {"unit": {"enum": ["C", "F"]}}, "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": UNIT}},
    {"type": "function", "function": {"name": "time"}},
]
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"unit": "C"}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "12"},
]


TWO_CALLS = [*HELLO, {**HISTORY[1], "tool_calls": HISTORY[1]["tool_calls"] * 2}, HISTORY[2], HISTORY[2], *HELLO]


def rendered(client, **body):
    return post(client, "/detokenize", tokens=post(client, "/tokenize", **body)["tokens"])["prompt"]


def message_both_ways(client, **body):
    """The reply's reasoning, content, calls and finish reason, which streaming must not change."""
    body = {"messages": HELLO, "seed": 0, "max_tokens": 200, **body}
    [choice] = ChatCompletion.model_validate(post(client, PATH, **body), strict=True).choices
    calls = [[call.function.name, call.function.arguments] for call in choice.message.tool_calls or ()]
    whole = getattr(choice.message, "reasoning", ""), choice.message.content or "", calls, choice.finish_reason

    reasoning, content, calls = "", "", []
    for chunk in stream(client, PATH, **body):
        [choice] = ChatCompletionChunk.model_validate(chunk, strict=True).choices
        reasoning += getattr(choice.delta, "reasoning_content", "")
        content += choice.delta.content or ""
        for call in choice.delta.tool_calls or ():
            calls += [[call.function.name, ""]] if call.id else []
            calls[call.index][1] += call.function.arguments
    assert (reasoning, content, calls, choice.finish_reason) == whole
    return whole


def test_a_stream_opens_each_choice_with_its_role_and_ends_with_usage(client):
    body = {"messages": HELLO, "n": 2, "seed": 0, "max_completion_tokens": 7, "ignore_eos": True}
    whole = post(client, PATH, **body)
    *chunks, last = stream(client, PATH, **body, stream_options={"include_usage": True})
    assert streamed_texts(chunks) == [choice["message"]["content"] for choice in whole["choices"]]
    assert sorted(c["choices"][0]["index"] for c in chunks if "role" in c["choices"][0]["delta"]) == [0, 1]
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 14)
    assert ChatCompletionChunk.model_validate(last, strict=True).usage.total_tokens == whole["usage"]["total_tokens"]


def test_logprobs_carry_the_bytes_of_characters_split_across_tokens(client):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "guided_choice": ["é😀"]}
    [choice] = ChatCompletion.model_validate(post(client, PATH, **body), strict=True).choices
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes) == "é😀</s>".encode()
    for entry in choice.logprobs.content:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and entry.logprob <= top[0]


def test_null_is_accepted_for_every_optional_field(client):
    fields = client.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"]["properties"]
    body = dict.fromkeys(fields) | {"messages": [{**HELLO[0], "name": None, "tool_calls": None}], "max_tokens": 1}
    assert post(client, PATH, **body)["usage"]["completion_tokens"] == 1


def test_a_final_message_can_be_continued_and_echoed(client):
    messages = [*HELLO, {"role": "assistant", "content": "Once"}]
    assert rendered(client, messages=messages, continue_final_message=True).endswith("assistant: Once")
    body = {"messages": messages, "continue_final_message": True, "echo": True, "guided_choice": [" upon"]}
    assert message_both_ways(client, **body)[1] == "Once upon"


@pytest.mark.parametrize(
    "constraint",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "unit", "schema": {"const": {"a": 1}}}}},
        {"structured_outputs": {"json": {"const": {"a": 1}}}},
        {"guided_json": '{"const": {"a": 1}}'},
        {"structured_outputs": {"regex": '\\{"a": 1\\}'}, "response_format": {"type": "text"}},
        {"structured_outputs": {"choice": ['{"a": 1}']}},
        {"structured_outputs": {"grammar": 'start: "{\\"a\\":" "1}"'}},
    ],
)
def test_every_spelling_of_a_constraint_is_obeyed(client, constraint):
    _, content, _, reason = message_both_ways(client, **constraint)
    assert (json.loads(content), reason) == ({"a": 1}, "stop")


def test_a_slow_grammar_stalls_no_other_request(client, monkeypatch):
    real, served_meanwhile = GrammarCompiler.compile, []

    def compile_slowly(self, structured, *others):
        if structured.regex == "slow":
            served_meanwhile.append(message_both_ways(client, guided_regex="quick")[1])
        return real(self, structured, *others)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_slowly)
    assert post(client, PATH, messages=HELLO, guided_regex="slow")["choices"][0]["message"]["content"] == "slow"
    assert served_meanwhile == ["quick"]


def test_a_named_tool_is_called_once_with_arguments_that_fit(client):
    choice = {"type": "function", "function": {"name": "weather"}}
    _, content, [(name, arguments)], reason = message_both_ways(client, tools=TOOLS, tool_choice=choice)
    assert (content, name, reason) == ("", "weather", "tool_calls")
    assert json.loads(arguments) in ({"unit": "C"}, {"unit": "F"})


def test_required_calls_one_of_the_tools(client):
    called = set()
    for seed in range(6):
        body = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 50}
        _, _, [(name, arguments)], _ = message_both_ways(client, seed=seed, **body)
        called.add((name, tuple(json.loads(arguments))))
    assert called == {("weather", ("unit",)), ("time", ())}


def test_auto_with_a_response_format_gives_either_a_call_or_that_format(client):
    body = {"tools": TOOLS[1:], "guided_json": {"const": 7}, "temperature": 50, "parallel_tool_calls": False}
    replies = {repr(message_both_ways(client, seed=seed, **body)[1:3]) for seed in range(8)}
    assert replies == {repr(("7", [])), repr(("", [["time", "{}"]]))}


def test_thinking_and_calls_go_to_their_own_fields(client, model_says):
    call = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    model_says(f"<think>\nHm.\n</think>\n\nWait.\n{call}\n{call}")
    assert message_both_ways(client, tools=TOOLS) == ("Hm.", "Wait.", [["time", "{}"]] * 2, "tool_calls")
    assert message_both_ways(client, tools=TOOLS, include_reasoning=False)[:2] == ("", "Wait.")
    assert message_both_ways(client, tools=TOOLS, parallel_tool_calls=False)[2] == [["time", "{}"]]
    assert message_both_ways(client, tools=TOOLS, tool_choice="none") == ("Hm.", f"Wait.\n{call}\n{call}", [], "stop")


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("{{ tools }}{# [TOOL_CALLS] #}", '[TOOL_CALLS] [{"name": "time", "arguments": {}}]'),
        ('{{ tools }}<|start_header_id|>"parameters"', '{"name": "time", "parameters": {}}'),
        ("{{ tools }}<tool_call><think>\n", '</think><tool_call>{"name": "time", "arguments": {}}</tool_call>'),
    ],
)
def test_auto_reads_the_format_that_the_template_teaches(llm, model_says, template, reply):
    model_says(reply)
    with server_thread(llm, chat_template="{{ messages[0].content }}" + template) as client:
        assert message_both_ways(client, tools=TOOLS) == ("", "", [["time", "{}"]], "tool_calls")


def test_a_template_gets_plain_content_parsed_arguments_and_its_variables(llm):
    template = (
        "{{ mood }}|{{ messages[0].role }}|{{ messages[0].content }}|"
        "{{ messages[1].tool_calls[0].function.name }}|"
        "{{ messages[1].tool_calls[0].function.arguments.unit }}|{{ messages[2].tool_call_id }}|"
        "{{ messages[2].content }}|{{ tools | length }}"
    )
    with server_thread(llm, chat_template=template) as client:
        body = {"messages": HISTORY, "tools": TOOLS, "chat_template_kwargs": {"mood": "{{ 1 + 1 }}"}}
        assert rendered(client, **body) == "{{ 1 + 1 }}|system|Be\nbrief|weather|C|1|12|2"
        assert "--tool-call-parser" in client.post(PATH, json=body).json()["error"]["message"]


def test_a_template_that_knows_no_tools_has_them_spelled_out(client):
    text = rendered(client, messages=HISTORY, tools=TOOLS)
    assert '"name": "time"' in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"unit": "C"}}\n</tool_call>' in text
    assert "user: <tool_response>\n12\n</tool_response>" in text


@pytest.mark.parametrize("mention", ["", "{{ messages[0].tools }}{{ messages[0]['tools'] }}{# tools #}"])
def test_spelled_out_results_keep_the_roles_alternating(llm, mention):
    template = mention + "{% for message in messages %}|{{ message.role }}={{ message.content }}{% endfor %}"
    with server_thread(llm, chat_template=template) as client:
        turns = rendered(client, messages=TWO_CALLS, tools=TOOLS).split("|")[1:]
    assert [(turn.partition("=")[0], turn.count("_response>")) for turn in turns] == [
        ("user", 0),
        ("assistant", 0),
        ("user", 4),
    ]


def test_a_llama_3_template_gets_one_call_in_each_message(llm):
    template = (
        "{% for m in messages if tools %}{{ raise_exception('one call') if m.tool_calls | length > 1 }}"
        "{{ m.content or m.tool_calls[0].function.name }} {% endfor %}"
    )
    with server_thread(llm, chat_template=template) as client:
        assert rendered(client, messages=TWO_CALLS, tools=TOOLS) == "Hello weather 12 weather 12 Hello "


def test_earlier_reasoning_and_refusals_reach_the_template(llm):
    message = {"role": "assistant", "reasoning": "Hm", "content": [{"type": "refusal", "refusal": "No"}]}
    with server_thread(llm, chat_template="{{ messages[0].reasoning_content }} {{ messages[0].content }}") as client:
        assert rendered(client, messages=[message]) == "Hm No"


def test_markers_that_are_special_tokens_are_read(tmp_path, model_says):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(tiny_checkpoint(tmp_path, vocab_size=VOCAB_SIZE + 4, max_position_embeddings=1024))
    call = json.dumps('{"name": "time", "arguments": {}}')
    model_says(grammar=f'start: <think> "Hm." </think> <tool_call> {call} </tool_call>')
    with AsyncLLM(tmp_path, kv_cache_memory_bytes=2**22) as llm, server_thread(llm) as client:
        assert message_both_ways(client, tools=TOOLS) == ("Hm.", "", [["time", "{}"]], "tool_calls")
        assert message_both_ways(client)[0] == "Hm."


def test_the_prompts_ids_and_logprobs_stand_once_beside_the_choices(client):
    body = {"messages": HELLO, "n": 2, "max_tokens": 3, "prompt_logprobs": 0, "return_token_ids": True}
    ids = post(client, "/tokenize", messages=HELLO)["tokens"]
    first, *later = stream(client, PATH, **body)
    for answer in (post(client, PATH, **body), first):
        assert (answer["prompt_token_ids"], len(answer["prompt_logprobs"])) == (ids, len(ids))
    assert later and not any("prompt_token_ids" in chunk for chunk in later)
