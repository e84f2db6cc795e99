"""Whatever a model prefers, a call that it opens names a known tool and fits that tool's schema."""

import json

import jsonschema
import pytest
from core_engine import LLM, RequestError, SamplingParams
from core_engine.chat.formats.description import first_named, known
from core_engine.chat.formats.writing import written_calls

from tests.chat.conversations import user
from tests.chat.replies import PLAIN, follower_of, function, tokenizer_for


def closed(required, **properties):
    return {"type": "object", "properties": properties, "required": required.split(), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = {
    "book": closed(
        "guest nights rooms",
        guest=closed("name", name={"type": "string", "minLength": 2, "maxLength": 8}, member={"type": "boolean"}),
        nights={"type": "integer", "minimum": 1, "maximum": 30},
        rooms={"type": "array", "items": {"$ref": "#/$defs/room"}, "minItems": 1, "maxItems": 2},
        note={"anyOf": [SHORT, {"type": "null"}]},
    )
    | {"$defs": {"room": closed("kind", kind={"enum": ["single", 'it\'s "big"', 2]}, **{"x:y, z": SHORT})}},
    "book_later": closed(
        "code",
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
        title={"type": "string", "minLength": 1, "maxLength": 10},
        rate={"type": "number", "minimum": 0, "maximum": 1},
        either={"type": ["string", "integer"], "maxLength": 2, "minimum": -9, "maximum": 9},
        grid={"type": "array", "items": {"type": "array", "items": SHORT, "maxItems": 2}, "maxItems": 2},
        day={"type": "string", "format": "date"},
    ),
    "ping": closed(""),
}
TOOLS = [function(name, schema) for name, schema in SCHEMAS.items()]
SYNTAXES = pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "glm47", "gemma4", "lfm2"])


def random_model(roomy_model, folder, as_tokens):
    tokenizer_for(PLAIN, repr(known().calls), as_tokens=as_tokens).save_pretrained(folder)
    return LLM(roomy_model, tokenizer=str(folder), kv_cache_memory_bytes=2**26)


@pytest.fixture(scope="module")
def llm(roomy_model, tmp_path_factory):
    with random_model(roomy_model, tmp_path_factory.mktemp("tokenizer"), as_tokens=True) as llm:
        yield llm


def check(llm, form, count, *, several=True):
    """Half of the replies must call a tool. The others are free, after a prefill that opens a call."""
    template = f"{PLAIN}{{% if tools %}}{{% endif %}}{{# {' '.join(form.seen_in)} #}}"
    options = {"tools": TOOLS, "tool_call_parser": form.names[0], "chat_template": template, "use_tqdm": False}
    params = SamplingParams(n=count // 2, seed=0, max_tokens=4000)
    opener = (form.opener or form.first_opener)[0].replace("{name}", "book")
    prefilled = [user("Go."), {"role": "assistant", "content": opener}]
    [demanded] = llm.chat([user("Go.")], params, tool_choice="required", parallel_tool_calls=several, **options)
    [opened] = llm.chat(prefilled, params, continue_final_message=True, parallel_tool_calls=False, **options)
    validators = {
        name: jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for name, schema in SCHEMAS.items()
    }
    names = set()
    for output in demanded.outputs + opened.outputs:
        assert output.finish_reason == "stop" and output.message["tool_calls"], output.text
        assert form.text_after or not output.message["content"]
        for call in (call["function"] for call in output.message["tool_calls"]):
            validators[call["name"]].validate(json.loads(call["arguments"]))
            names.add(call["name"])
    return names


@SYNTAXES
def test_a_random_models_calls_fit_their_schemas(llm, name):
    check(llm, first_named("calls", name), 8)


@pytest.mark.slow
@pytest.mark.parametrize("form", known().calls, ids=lambda form: form.names[0])
def test_500_of_500_calls_fit(llm, form):
    assert check(llm, form, 500, several=False) == SCHEMAS.keys()


@pytest.mark.slow
def test_calls_fit_where_no_marker_is_a_token(roomy_model, tmp_path):
    with random_model(roomy_model, tmp_path, as_tokens=False) as llm:
        for form in known().calls:
            check(llm, form, 4, several=False)


def can_call(name, parameters, arguments, called="f", **request):
    follower = follower_of(name)
    turn = follower.turn(tools=[function("f", parameters)], **request)
    calls = [{"function": {"name": called, "arguments": arguments}}]
    text = written_calls(turn.params.plan.splitter.syntax.calls, calls)
    try:
        follower.recite(turn, text)
    except AssertionError:
        return False
    return follower.says(text, tools=[function("f", parameters)], **request) == ("", "", [(called, arguments)])


PAIR = {"properties": {"a": {"type": "integer"}, "b": SHORT}, "required": ["a"]}


@SYNTAXES
def test_a_chosen_call_is_held_to_a_known_tool_and_its_schema_in_any_order(name):
    assert can_call(name, PAIR, {"a": 1, "b": "x"}) and can_call(name, PAIR, {"b": "x", "a": 1})
    for arguments in ({}, {"b": "x"}, {"a": "x"}, {"a": 1, "b": "too long"}, {"a": 1, "c": 1}):
        assert not can_call(name, PAIR, arguments)
    assert not can_call(name, PAIR, {"a": 1}, called="g")


@SYNTAXES
@pytest.mark.parametrize(
    "parameters",
    [
        {"propertyNames": {"enum": ["a"]}},
        {"required": ["a"]},
        {"additionalProperties": {"type": "object"}},
        {"properties": {"a": {"type": "object"}}},
        {"properties": {"a": {"$ref": "#"}, "b": {"type": "array"}}},
        {"anyOf": [closed("b", b=SHORT), closed("a", a={})]},
        {"properties": {"a": {"type": "dict"}}},
        {"properties": {**{f"p{number}": SHORT for number in range(70)}, "a": {}}},
    ],
)
def test_schemas_of_other_shapes_let_their_arguments_through(name, parameters):
    assert can_call(name, parameters, {"a": {"b": [1, "x", None]}})


@pytest.mark.parametrize("name", ["qwen3_xml", "glm47", "minimax_m2", "deepseek_v32"])
def test_a_bare_value_takes_the_type_that_fits(name):
    either = {"type": ["string", "integer", "null", "boolean"], "minLength": 2, "maxLength": 5000, "maximum": 50}
    for value in (None, True, 42, "99", "<b>\n</param " * 20):
        assert can_call(name, {"properties": {"a": either}}, {"a": value})
    assert not can_call(name, {"properties": {"a": either}}, {"a": "x"})


def test_what_no_grammar_enforces_is_checked_in_a_call_that_is_demanded():
    unique = {"properties": {"ids": {"uniqueItems": True}}}
    assert can_call("hermes", unique, {"ids": [1, 2]}, tool_choice="required")
    with pytest.raises(RequestError, match="uniqueItems"):
        can_call("hermes", unique, {"ids": [1, 1]}, tool_choice="required")
    composed = {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}
    with pytest.raises(RequestError, match="unevaluatedProperties"):
        can_call("hermes", composed, {"b": 1}, tool_choice="required")


def test_an_answer_in_place_of_calls_is_checked():
    params = {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}
    assert follower_of("hermes").says("[1, 2]", params, tools=TOOLS) == ("", "[1, 2]", [])
    with pytest.raises(RequestError, match="uniqueItems"):
        follower_of("hermes").says("[1, 1]", params, tools=TOOLS)
