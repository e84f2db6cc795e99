"""Where a model's format comes from: its template, a name, a file or its response template."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from core_engine import ConfigError, RequestError
from core_engine.chat.formats.description import names_of

from tests.chat.conversations import call, result, user
from tests.chat.replies import PLAIN, Follower, function, tokenizer_for

MANUAL = (Path(__file__).parents[2] / "docs" / "replies.md").read_text()
TOOLS = [function("weather", {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}})]
UNKNOWN = PLAIN + "{{ tools }}<|plan|><|done|><|use|><|used|>"
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant: ",
    "fields": {
        "thinking": {"open": "<|plan|>", "close": "<|done|>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<\|use\|>(?P<name>\w+) ",
            "close": "<|used|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "</s>", "content": "text"},
    },
}
REPLY = '<|plan|>Hm.<|done|>Wait.<|use|>weather {"days": 2}<|used|><|use|>weather {"zip": "1"}<|used|>'
TURN = ("Hm.", "Wait.", [("weather", {"days": 2}), ("weather", {"zip": "1"})])


def test_an_unknown_format_is_refused_for_auto_and_a_demanded_call_is_plain_json():
    follower = Follower(tokenizer_for(UNKNOWN))
    with pytest.raises(RequestError, match="--tool-call-parser"):
        follower.turn(tools=TOOLS)
    said = follower.says('[{"name": "weather", "arguments": {}}]', tools=TOOLS, tool_choice="required")
    assert said == ("", "", [("weather", {})])


def test_a_template_that_writes_calls_its_own_way_is_not_taken_for_one_with_the_same_marker(all_templates):
    with pytest.raises(RequestError, match="shows no known format"):
        Follower(tokenizer_for(all_templates["MiniMax-M3"])).turn(tools=TOOLS)


@pytest.mark.parametrize("as_tokens", [True, False])
def test_a_checkpoints_response_template_reads_its_replies(as_tokens):
    tokenizer = tokenizer_for(UNKNOWN, as_tokens=as_tokens)
    tokenizer.response_template = RESPONSE_TEMPLATE
    follower = Follower(tokenizer)
    assert follower.says(REPLY, tools=TOOLS) == TURN
    assert follower.says("<|plan|>No END<|done|>Yes END no", {"stop": "END"}) == ("No END", "Yes", [])
    assert follower.says('<|use|>weather {"da', tools=TOOLS) == ("", "", [])
    with pytest.raises(RequestError, match="not among the tools"):
        follower.says("<|use|>other {}<|used|>", tools=TOOLS)


def test_a_file_can_hold_a_response_template(tmp_path):
    (path := tmp_path / "format.json").write_text(json.dumps(RESPONSE_TEMPLATE))
    assert Follower(tokenizer_for(UNKNOWN), tool_call_parser=str(path)).says(REPLY, tools=TOOLS) == TURN


def test_the_manuals_format_is_read_enforced_and_written(tmp_path):
    described = re.search("```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
    (path := tmp_path / "format.toml").write_bytes(described.replace("\n", "\r\n").encode("utf-8-sig"))
    follower = Follower(tokenizer_for(UNKNOWN), tool_call_parser=str(path))
    assert follower.says(REPLY, tools=TOOLS) == TURN
    with pytest.raises(AssertionError, match="may not follow"):
        follower.says(REPLY.replace("2", "x"), tools=TOOLS)
    prompt = follower.turn(messages=[user("So?"), call({"days": 2}), result("sun")], tools=TOOLS).prompt
    assert 'assistant: <|use|>weather {"days": 2}<|used|>\ntool: sun' in prompt.text


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[calls", "cannot read"),
        ("call = 'x'", "is outside"),
        ("[reasoning]\nopen = 'a'\nclose = 'b'", "describes no calls"),
        ("[calls]\nopener = 'x'", "'call' is missing"),
        ("[calls]\ncal = 'x'", "no key 'cal'"),
        ("[calls]\ncall = 3", "must be text"),
        ("[calls]\ncall = '<x>{name}'", "{arguments}"),
        ("[calls]\ncall = '<x>{name}{arguments}'\nopener = '<y>'", "opener"),
    ],
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, text, complaint):
    (path := tmp_path / "format.toml").write_text(text)
    with pytest.raises(ConfigError, match=re.escape(complaint)):
        Follower(tokenizer_for(PLAIN), tool_call_parser=str(path))


@pytest.mark.parametrize(("name", "complaint"), [("hermez", "one of .* hermes"), ("hf", "this model has none")])
def test_a_name_that_will_not_do_is_refused(name, complaint):
    with pytest.raises(ConfigError, match=complaint):
        Follower(tokenizer_for(PLAIN), tool_call_parser=name)


def test_the_manual_has_every_name():
    assert not [name for kind in ("calls", "reasoning") for name in names_of(kind) if f"`{name}`" not in MANUAL]


def test_the_engine_imports_no_grammar_or_schema_library_before_it_needs_one():
    code = "import sys, core_engine.engine.llm; sys.exit(sorted({'llguidance', 'jsonschema'} & {*sys.modules}) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)
