"""Responses and Messages, read strictly through their SDKs' own types."""

import json

import anthropic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.serving import MESSAGES, RESPONSES

_EVENTS = {RESPONSES: TypeAdapter(ResponseStreamEvent), MESSAGES: TypeAdapter(RawMessageStreamEvent | ErrorResponse)}
_WHOLE = {RESPONSES: Response, MESSAGES: Message}

UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"unit": "C"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
EVERYTHING = f"<think>\nHm.\n</think>\n\nWait.\n{WEATHER}\n{TIME}"
"""A reply with reasoning, text and two calls."""
SHOWS_EVERYTHING = (
    "{{ tools | tojson }}{% for m in messages %}|{{ m.role }}{{ m.tool_call_id }}{{ m.reasoning_content }}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}{% endfor %}"
)


def anthropic_for(client, key="unused"):
    return anthropic.Anthropic(base_url=str(client.base_url), api_key=key, max_retries=0, timeout=client.timeout.read)


def checked_whole(path, text):
    _WHOLE[path].model_validate_json(text, strict=True)
    return json.loads(text)


def checked_events(path, text):
    events = []
    for name, data in (block.split("\n") for block in text.removesuffix("\n\n").split("\n\n")):
        _EVENTS[path].validate_json(data := data.removeprefix("data: "), strict=True)
        events.append(json.loads(data))
        assert name == f"event: {events[-1]['type']}"
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def whole(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return checked_whole(path, response.text)


def streamed(client, path, **body):
    response = client.post(path, json={**body, "stream": True})
    assert response.status_code == 200, response.text
    return checked_events(path, response.text)
