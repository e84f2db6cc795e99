"""What a request's tools and a reply's text cost others. Work is counted, never timed."""

import gc
import json
import sys
import threading

import pytest
import regex
from core_engine import RequestError, SamplingParams
from core_engine.chat import functions
from core_engine.chat.events import CallArguments, Reasoning, Text
from core_engine.chat.functions import Function
from core_engine.chat.replies import arguments
from core_engine.chat.request import ChatRequest
from core_engine.schemas import branches, patterns

from tests.chat.conversations import user
from tests.chat.replies import follower_of, function
from tests.engine.test_step_work import spy

TOOLS = [function("f", {"properties": {"a": {"type": "integer"}}})]


def feeder(turn):
    reader, marked = turn.parser()._reader, turn.params.plan.splitter.syntax.markers.marked
    return lambda text, last=False: reader.feed(marked(text), last=last)


def searches_made(work):
    called, before = [], sys.getprofile()
    sys.setprofile(lambda _frame, event, function: event == "c_call" and called.append(function.__name__))
    try:
        work()
    finally:
        sys.setprofile(before)
    return called.count("match") + called.count("search")


def test_salts_share_no_compiled_names(monkeypatch):
    chat, request = follower_of("hermes").chat, ChatRequest(messages=[user("Go.")], tools=[function("private")])
    compiles, counts = spy(monkeypatch, patterns, "compiled_apart"), []
    for salt in "aab":
        chat.prepare(request, SamplingParams(), salt=salt)
        counts.append(sum("private" in call[0] for call in compiles))
    assert counts[0] and counts == [counts[0], counts[0], 2 * counts[0]]


def test_the_regex_library_keeps_nothing_of_a_request():
    schema = {"properties": {"a<secret>": {"type": "string", "pattern": "secret"}}}
    turn = follower_of("qwen3_xml").turn(tools=[function("secret", schema, strict=True)])
    assert feeder(turn)("<tool_call>\n<function=secret>\n<parameter=a<secret>>\nb")
    assert Function.of(function("f", schema)).miss("{}") is None
    tables = [one for one in gc.get_referents(regex.compile.__globals__) if isinstance(one, dict)]
    assert tables and not [key for table in tables for key in table if "secret" in repr(key)]


@pytest.mark.parametrize("lead", ["", "<think>a", "a", "<tool_call>", "<tool_call>\n<function=f>"])
def test_a_long_run_of_blanks_is_not_read_again_for_each_one(lead):
    turn = follower_of("qwen3_xml").turn(tools=TOOLS)
    feed, events = feeder(turn), []
    events += feed(lead + " " * 100)
    assert not searches_made(lambda: events.extend(feed(" \n")))
    assert searches_made(lambda: events.extend(feed("b", True)))

    def said(events):
        return ["".join(one.text for one in events if isinstance(one, kind)) for kind in (Text, Reasoning)]

    assert said(events) == said(feeder(turn)(lead + " " * 101 + "\nb", True))


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "pythonic", "gemma4", "mistral"])
def test_no_pattern_goes_back_over_a_run_of_blanks(name):
    """A search that did would take minutes, and the library would end it."""
    syntax = follower_of(name).turn(tools=TOOLS).params.plan.splitter.syntax
    key, blanks = arguments.Signature(syntax, Function.of(TOOLS[0])).key, " " * 300_000
    for pattern in (syntax.next_head, syntax.tail, key, arguments._BARE_KEY):
        for lead in ("", ","):
            match = pattern.match(f"{lead}{blanks}(", timeout=20)
            assert not match or "(" not in match[0]


def test_a_large_schema_is_read_before_its_call_and_small_ones_only_if_called(monkeypatch):
    large = {"properties": {f"k{number}": {"type": ["string", "integer"], "minimum": 5} for number in range(100)}}
    schemas = spy(monkeypatch, functions, "_closed")
    turn = follower_of("qwen3_xml").turn(tools=[function("large", large, strict=True), *TOOLS])
    assert len(schemas) == 1
    later = [spy(monkeypatch, *one) for one in ((functions, "plain_schema"), (branches.Branches, "of"))]
    call = (
        "<tool_call>\n<function=large>\n<parameter=k1>\n7\n</parameter>\n<parameter=k2>\n3\n</parameter>\n</function>"
    )
    events = feeder(turn)(call + "\n</tool_call>", True)
    assert json.loads("".join(one.text for one in events if isinstance(one, CallArguments))) == {"k1": 7, "k2": "3"}
    assert later == [[], []]


def test_reading_one_schema_holds_up_no_other(monkeypatch):
    real, other, keys = functions._closed, Function.of(TOOLS[0]), []

    def closed(parameters):
        if not parameters:
            thread = threading.Thread(target=lambda: keys.append(other.keys))
            thread.start()
            thread.join(20)
            assert keys == [["a"]]
        return real(parameters)

    monkeypatch.setattr(functions, "_closed", closed)
    assert Function("slow").keys == [] and keys


@pytest.mark.parametrize(
    "member",
    [
        lambda key: {"properties": {key: {"type": "integer"}}},
        lambda key: {"anyOf": [{"properties": {key: {"type": "integer"}}}, {"required": [key]}]},
    ],
)
def test_a_long_all_of_is_refused_after_bounded_work(member, monkeypatch):
    def tools(count):
        return [function("f", {"allOf": [member(f"k{number}") for number in range(count)]})]

    monkeypatch.setattr(branches, "MAX_STEPS", 5000)
    assert len(Function.of(tools(5)[0]).keys) == 5
    merges = spy(monkeypatch, branches, "_all_of")
    with pytest.raises(RequestError, match="over 5000 steps"):
        follower_of("qwen3_xml").turn(tools=tools(1000))
    assert len(merges) < 5000
