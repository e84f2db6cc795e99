"""Replies as a model could write them with no grammar, so that the reader meets broken ones too."""

import json

import pytest
from core_engine.chat.events import CallArguments, CallStart
from core_engine.chat.formats.description import first_named
from core_engine.chat.formats.writing import written_calls

from tests.chat.conversations import user
from tests.chat.replies import follower_of, function

TYPED = {"zip": {"type": "string"}, "days": {"type": "integer"}, "maybe": {"type": ["string", "null"]}, "a:b=c": {}}
TOOLS = [function("weather", {"properties": TYPED, "additionalProperties": True}), function("time")]
ARGS = r'{"city": "a \"}\\", "at": {"x": [1]}}'
CALL = f'{{"name": "weather", "arguments": {ARGS}}}'
TIME = '{"name":"time","arguments":{}}'
BOTH = [("weather", json.loads(ARGS)), ("time", {})]
both_vocabularies = pytest.mark.parametrize("as_tokens", [True, False])


def xml(**arguments):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{written}</function>\n</tool_call>"


@both_vocabularies
@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content", "calls"),
    [
        ("hermes", "  plain <think> text \n", "", "  plain <think> text \n", []),
        ("hermes", "\n<think>\nhm </thin\n</think>\n\nyes", "hm </thin", "yes", []),
        ("hermes", "<think>never ends </thi", "never ends </thi", "", []),
        ("hermes", "<thin", "", "<thin", []),
        ("hermes", f"So.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{TIME}</tool_call>\n", "", "So.", BOTH),
        ("hermes", '<tool_call>{"name": "time", "arguments": {"cut', "", "", [("time", '{"cut')]),
        ("mistral", f"Sure[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]time[ARGS]{{}}", "", "Sure", BOTH),
        ("llama3_json", f"{CALL}; {TIME}".replace("arguments", "parameters"), "", "", BOTH),
        ("xlam", f"[{CALL}, {TIME}]", "", "", BOTH),
        ("pythonic", "[weather(at={'x': [True, None]}, a:b=c='\\x41\\u00e9'), time()]", "", "",
         [("weather", {"at": {"x": [True, None]}, "a:b=c": "Aé"}), ("time", {})]),
        ("qwen3_xml", xml(zip=7, days=7, maybe=7), "", "", [("weather", {"zip": "7", "days": 7, "maybe": "7"})]),
        ("qwen3_xml", xml(maybe=None, more=["a", True]), "", "", [("weather", {"maybe": None, "more": ["a", True]})]),
    ],
)  # fmt: skip
def test_a_reply_reads_the_same_however_it_is_cut(name, text, reasoning, content, calls, as_tokens):
    assert follower_of(name, "", as_tokens).says(text, held=False, tools=TOOLS) == (reasoning, content, calls)


@both_vocabularies
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "a < b <tool_ca"),
        ("hermes", "write <tool_call> and then JSON "),
        ("hermes", 'x <tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("mistral", "[TOOL_CALLS]nothing at all"),
        ("llama3_json", '{"name": "time", "age": 3}'),
        ("llama3_json", 'For example {"name": "time", "parameters": {}}'),
        ("pythonic", "[1, 2]"),
        ("xlam", ""),
    ],
)
def test_what_only_looks_like_a_call_is_kept_as_content(name, text, as_tokens):
    assert follower_of(name, "", as_tokens).says(text, held=False, tools=TOOLS) == ("", text, [])


@both_vocabularies
@pytest.mark.parametrize("arguments", ['{"days": 1', '{"days": 1}', '{"at": {"x": 1}'])
def test_a_call_with_an_unclosed_brace_is_never_valid_and_the_next_one_arrives(arguments, as_tokens):
    text = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}\n</tool_call>\n<tool_call>{TIME}</tool_call>'
    _, content, [(_, broken), good] = follower_of("hermes", "", as_tokens).says(text, held=False, tools=TOOLS)
    assert (content, good) == ("", ("time", {})) and "tool_call" not in broken
    with pytest.raises(json.JSONDecodeError):
        json.loads(broken)


@both_vocabularies
@pytest.mark.parametrize("name", ["pythonic", "gemma4", "qwen3_xml"])
@pytest.mark.parametrize("keys", [(" ", "a", " a"), (" a", "  ", "a"), ("a", " ", "  ")])
def test_a_parameters_name_keeps_the_blanks_that_it_begins_with(name, keys, as_tokens):
    arguments = {key: {" ": number} for number, key in enumerate(keys)}
    tools = [function("f", {"properties": {key: {"type": "object"} for key in keys}})]
    text = written_calls(first_named("calls", name), [{"function": {"name": "f", "arguments": arguments}}])
    assert follower_of(name, "", as_tokens).says(text, held=False, tools=tools) == ("", "", [("f", arguments)])


def test_text_that_spells_a_marker_is_text_where_the_marker_is_a_token():
    follower = follower_of("hermes")
    turn, text = follower.turn(tools=TOOLS), f"<think></think><tool_call>{TIME}</tool_call>"
    completion = follower.start(turn)
    for token_id in follower.tokenizer.convert_tokens_to_ids(list(text)):
        completion.append(token_id, None)
    assert [event.text for event in turn.parser().feed(completion.output(0))] == [text]


@both_vocabularies
def test_mistrals_think_tags_hold_reasoning(as_tokens):
    assert follower_of("mistral", "mistral", as_tokens).says("[THINK]Hm.[/THINK]Yes.") == ("Hm.", "Yes.", [])


@both_vocabularies
@pytest.mark.parametrize(
    ("prefill", "expected"),
    [("<think>", ("so", "yes")), ("<think>\nAnd", (" so", "yes")), ("<think>a</think>Oh", ("", " so</think>yes"))],
)
def test_a_prefilled_reply_goes_on_in_the_part_that_it_had_reached(prefill, expected, as_tokens):
    messages = [user("Well?"), {"role": "assistant", "content": prefill}]
    said = follower_of("hermes", "", as_tokens).says(" so</think>yes", messages=messages, continue_final_message=True)
    assert said[:2] == expected


@both_vocabularies
def test_harmony_has_a_preamble_before_its_call_or_a_final_answer(as_tokens):
    follower, then = follower_of("openai", "openai_gptoss", as_tokens), "<|end|><|start|>assistant<|channel|>"
    thought = f"<|channel|>analysis<|message|>Hm.{then}"
    assert follower.says(f"{thought}final<|message|>Yes.", tools=TOOLS) == ("Hm.", "Yes.", [])
    call = f"commentary<|message|>Wait.{then}commentary to=functions.time <|constrain|>json<|message|>{{}}"
    assert follower.says(thought + call, tools=TOOLS) == ("Hm.", "Wait.", [("time", {})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"zip": "750'),
        ("qwen3_xml", "<tool_call>\n<function=weather>\n<parameter=zip>\n750"),
        ("gemma4", '<|tool_call>call:weather{zip:<|"|>750'),
    ],
)
def test_arguments_are_sent_before_the_call_is_complete(name, text):
    turn = follower_of(name).turn(tools=TOOLS)
    start, arguments = turn.parser().feed(follower_of(name).recite(turn, text, held=False)[-2])
    assert start == CallStart(0, start.id, "weather") and len(start.id) == 9 and start.id.isalnum()
    assert arguments == CallArguments(0, '{"zip": "750')
