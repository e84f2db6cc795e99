import random

import pytest
from core_engine.chat.reader import Reader
from core_engine.chat.tools import BARE_JSON, HERMES, MISTRAL, format_of

ARGS = r'{"city": "a \"}\\", "at": {"x": [1]}}'
CALL = f'{{"name": "weather", "arguments": {ARGS}}}'
TIME = '{"name":"time","parameters":{}}'
BOTH = [("weather", ARGS), ("time", "{}")]

REPLIES = [
    (None, "  plain <think> text \n", "", "  plain <think> text \n", []),
    (None, "\n<think>\nhm </thin\n</think>\n\nyes", "hm </thin", "yes", []),
    (None, "<think>never ends </thi", "never ends </thi", "", []),
    (None, "<thin", "", "<thin", []),
    (None, f"<tool_call>{CALL}</tool_call>", "", f"<tool_call>{CALL}</tool_call>", []),
    (
        HERMES,
        f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{TIME}</tool_call>\n",
        "",
        "Let me see.",
        BOTH,
    ),
    (HERMES, f"<think>a <tool_call></think><tool_call>{TIME}", "a <tool_call>", "", BOTH[1:]),
    (HERMES, '<tool_call>{"arguments": {"a":1}, "name": "time"}</tool_call>', "", "", [("time", '{"a": 1}')]),
    (HERMES, '<tool_call>{"name": "time"}</tool_call>', "", "", [("time", "{}")]),
    (HERMES, '<tool_call>{"name": "time", "arguments": {"cut', "", "", [("time", '{"cut')]),
    (MISTRAL, f"[TOOL_CALLS] [{CALL}, {TIME}]", "", "", BOTH),
    (MISTRAL, f"Sure[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]time[CALL_ID]abc[ARGS]{{}}", "", "Sure", BOTH),
    (BARE_JSON, f"{CALL}; {TIME}", "", "", BOTH),
    (BARE_JSON, f"[{CALL}, {TIME}]", "", "", BOTH),
]
NOT_CALLS = [
    (HERMES, "a < b <tool_ca"),
    (HERMES, "write <tool_call> and then JSON "),
    (HERMES, 'x <tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
    (HERMES, '<tool_call>{"name": oops}</tool_call>'),
    (HERMES, '<tool_call>{"name": ["time"], "arguments": {}}'),
    (MISTRAL, "[TOOL_CALLS]nothing at all"),
    (MISTRAL, '[TOOL_CALLS]see {"name": "x"}'),
    (BARE_JSON, '{"name": "time", "age": 3}'),
    (BARE_JSON, f"For example {CALL}"),
    (BARE_JSON, "[1, 2]"),
    (BARE_JSON, ""),
]


def parse(pieces, call_format, thinking=None):
    parser = Reader(thinking=thinking, call_format=call_format, tool_names={"weather", "time"})
    deltas = [parser.feed(piece, last=number == len(pieces)) for number, piece in enumerate(pieces, 1)]
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls):
        if "id" in call:
            calls.append((call["function"]["name"], ""))
        name, arguments = calls[call["index"]]
        calls[call["index"]] = name, arguments + call["function"]["arguments"]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


def cuttings(text):
    yield [text]
    yield [*text, ""]
    rng = random.Random(0)
    for _ in range(30):
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        yield [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize(("call_format", "text", "reasoning", "content", "calls"), REPLIES)
def test_a_reply_reads_the_same_however_it_is_cut(call_format, text, reasoning, content, calls):
    for pieces in cuttings(text):
        assert parse(pieces, call_format) == (reasoning, content, calls)


@pytest.mark.parametrize(("call_format", "text"), NOT_CALLS)
def test_what_only_looks_like_a_call_is_kept_as_content(call_format, text):
    for pieces in cuttings(text):
        assert parse(pieces, call_format) == ("", text, [])


def test_the_prompt_can_open_the_think_block():
    assert parse(["so", "</think>", "yes"], None, thinking=True) == ("so", "yes", [])


def test_arguments_are_sent_before_the_call_is_complete():
    parser = Reader(thinking=None, call_format=HERMES, tool_names={"time"})
    [call] = parser.feed('<tool_call>{"name": "time", "arguments": {"zone', last=False).tool_calls
    assert call["function"] == {"name": "time", "arguments": '{"zone'}
    assert len(call["id"]) == 9 and call["id"].isalnum()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ tools }} <tool_call>{{ call | tojson }}</tool_call>", HERMES),
        ("[AVAILABLE_TOOLS]{{ tools }} [TOOL_CALLS]", MISTRAL),
        ('<|start_header_id|>{{ tools }} {"name": name, "parameters": values}', BARE_JSON),
        ("{{ tools }} <tool_call><function=name>", None),
        ("{{ tools }}", None),
    ],
)
def test_the_format_is_chosen_from_the_template(template, expected):
    assert format_of(template) == expected
