from pydantic import UUID4, BaseModel

from tests.server.serving import post

PATH = "/v1/chat/completions"


def calling(parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    messages = [{"role": "user", "content": "Hello"}]
    return {"messages": messages, "tools": [tool], "tool_choice": tool, "max_tokens": 200, "seed": 0}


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
