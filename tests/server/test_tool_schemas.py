import json

import pytest
from core_engine.chat.grammar import Function, call_grammar
from core_engine.contracts.errors import RequestError
from pydantic import UUID4, BaseModel

from tests.engine.walks import can_write
from tests.server.serving import post

PATH = "/v1/chat/completions"
SET = {"properties": {"ids": {"uniqueItems": True}}}


def can_call(parameters, *calls):
    functions = [Function(name="f", parameters=parameters), Function(name="g", parameters={"properties": {"ids": {}}})]
    text = json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])
    return can_write(text, grammar=call_grammar(functions, several=True))


def calling(parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    messages = [{"role": "user", "content": "Hello"}]
    return {"messages": messages, "tools": [tool], "tool_choice": tool, "max_tokens": 200, "seed": 0}


def test_each_call_is_checked_against_its_own_function():
    assert can_call(SET, ("g", {"ids": [1, 1]}), ("f", {"ids": [1, 2]}))
    with pytest.raises(RequestError, match="uniqueItems"):
        can_call(SET, ("f", {"ids": [1, 1]}), ("f", {"ids": [1, 2]}))


def test_an_answer_in_place_of_calls_is_checked():
    grammar = call_grammar([Function(name="f")], several=True, or_answer=SET | {"type": "object"})
    with pytest.raises(RequestError, match="uniqueItems"):
        can_write('{"ids": [1, 1]}', grammar=grammar)


@pytest.mark.parametrize(
    "parameters",
    [{"propertyNames": {"enum": ["a"]}}, {"required": ["a"]}, {"if": {}, "then": {"properties": {"a": {}}}}],
)
def test_parameters_may_be_named_outside_properties(parameters):
    assert can_call(parameters, ("f", {"a": 1}))


def test_a_composed_schema_may_still_close_its_parameters():
    with pytest.raises(RequestError, match="unevaluatedProperties"):
        can_call({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, ("f", {"b": 1}))


def test_a_served_call_validates(client):
    class Arguments(BaseModel):
        id: UUID4
        flags: set[bool]

    [choice] = post(client, PATH, **calling(Arguments.model_json_schema()))["choices"]
    Arguments.model_validate_json(choice["message"]["tool_calls"][0]["function"]["arguments"])


def test_a_served_call_that_misses_is_an_error(client):
    body = calling({"properties": {"ids": {"const": [1, 1], "uniqueItems": True}}, "required": ["ids"]})
    whole, streamed = client.post(PATH, json=body), client.post(PATH, json=body | {"stream": True})
    assert whole.status_code == 400 and "uniqueItems fails at $.ids" in whole.text
    assert "uniqueItems fails" in streamed.text and '"finish_reason":"' not in streamed.text.replace(" ", "")
