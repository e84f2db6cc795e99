"""Messages as callers write them, in the one form that templates expect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from core_engine.chat.images import is_image, place_of
from core_engine.contracts.errors import RequestError

Messages = Sequence[Mapping[str, Any]]
Conversation = list[dict[str, Any]]

USUAL_ROLES = ("system", "user", "assistant", "tool")
_REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
"""Clients send one of these, and a template reads one."""
_OTHER_KNOWN_ROLES = ("developer", "function", "ipython", "model")
UNSUPPORTED_IN_MESSAGES = {
    "audio": "the engine reads only text and images",
    "function_call": "use tool_calls",
    "images": "put image_url parts into content",
    "partial": "use continue_final_message",
    "prefix": "use continue_final_message",
}


def plain_role(role: str) -> str:
    """Templates compare a role, and write it into the prompt beside control tokens."""
    word = role.strip()
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", word):
        raise RequestError(f"the role {role!r:.80} is not a plain word; use one of {', '.join(USUAL_ROLES)}")
    return word.lower() if word.lower() in (*USUAL_ROLES, *_OTHER_KNOWN_ROLES) else word


def plain_messages(messages: Messages) -> Conversation:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a non-empty list of {"role": ..., "content": ...}')
    return [_plain_message(message, number) for number, message in enumerate(messages, 1)]


def _plain_message(message: Any, number: int) -> dict[str, Any]:
    """Text models' templates expect content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f'message {number} must be like {{"role": "user", "content": "..."}}')
    fields = {name: value for name, value in message.items() if value is not None}
    for name, remedy in UNSUPPORTED_IN_MESSAGES.items():
        if fields.get(name):
            raise RequestError(f"{name} is not supported in message {number}: {remedy}")
    role, refusal = plain_role(fields["role"]), fields.pop("refusal", "")
    content = fields.get("content", "" if role in ("assistant", "tool", "function") else None)
    if isinstance(content, list):
        if role not in ("user", "tool", "function") and any(map(is_image, content)):
            raise RequestError(f"message {number} has an image and the role {role}; put it into a user's message")
        texts = [place_of(number, index) if is_image(part) else _text_of(part) for index, part in enumerate(content)]
        content = "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str) or not isinstance(refusal, str):
        raise RequestError(f"the content of message {number} must be a string or a list of text and image parts")
    if stated := [fields[name] for name in _REASONING_NAMES if name in fields]:
        fields = dict.fromkeys(_REASONING_NAMES, stated[0]) | fields
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = _plain_calls(calls, number)
    return fields | {"role": role, "content": content or refusal}


def _text_of(part: Any) -> Any:
    return isinstance(part, Mapping) and part.get("text", part.get("refusal"))


def _plain_calls(calls: Any, number: int) -> list[dict[str, Any]]:
    plain = []
    for given in calls if isinstance(calls, list | tuple) else [calls]:
        call = given.model_dump() if hasattr(given, "model_dump") else given
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RequestError(f'tool_calls of message {number} must be a list of {{"function": {{"name": ...}}}}')
        function = {"name": function["name"], "arguments": function.get("arguments") or {}}
        plain.append(({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function})
    return plain
