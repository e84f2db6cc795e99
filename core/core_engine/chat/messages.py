"""Messages as callers write them, in the one form that templates expect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from core_engine.contracts.errors import RequestError

Messages = Sequence[Mapping[str, Any]]

USUAL_ROLES = ("system", "user", "assistant", "tool")
_OTHER_KNOWN_ROLES = ("developer", "function", "ipython", "model")


def plain_role(role: str) -> str:
    """Templates compare a role, and write it into the prompt beside control tokens."""
    word = role.strip()
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", word):
        raise RequestError(f"the role {role!r:.80} is not a plain word; use one of {', '.join(USUAL_ROLES)}")
    return word.lower() if word.lower() in (*USUAL_ROLES, *_OTHER_KNOWN_ROLES) else word


def plain_messages(messages: Messages) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a non-empty list of {"role": ..., "content": ...}')
    return [_plain_message(message, number) for number, message in enumerate(messages, 1)]


def _plain_message(message: Any, number: int) -> dict[str, Any]:
    """Text models' templates expect content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f'message {number} must be like {{"role": "user", "content": "..."}}')
    role, content = plain_role(message["role"]), message.get("content")
    if content is None and role == "assistant":
        content = ""
    elif isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"the content of message {number} must be a string or a list of text parts")
    return {name: value for name, value in message.items() if value is not None} | {"role": role, "content": content}
