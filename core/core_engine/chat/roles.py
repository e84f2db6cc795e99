"""OpenAI's roles, for templates that know fewer."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from core_engine.chat.images import after_the_results
from core_engine.chat.messages import Conversation
from core_engine.chat.tools import results_as_text

_INSTRUCTING = ("system", "developer")


def in_known_roles(messages: Conversation, template: str) -> Iterator[Conversation]:
    """The conversation in each arrangement that some templates need, the one nearest to the caller's first."""
    knows_developer = re.search("""['"]developer['"]""", template)
    seen = []
    usual = _as_tool_results(messages)
    for given in (usual, after_the_results(usual), results_as_text(messages, "function")):
        gathered = _gathered(given)
        for arranged in (given if knows_developer else _as_system(given), gathered, _in_first_message(gathered)):
            if arranged not in seen:
                seen.append(arranged)
                yield arranged


def _as_system(messages: Conversation) -> Conversation:
    """A developer's message joins the system messages beside it, because few models have seen two."""
    arranged: Conversation = []
    for _, group in groupby(messages, lambda message: message["role"] in _INSTRUCTING):
        run = list(group)
        arranged += [_joined(run, "system")] if any(message["role"] == "developer" for message in run) else run
    return arranged


def _gathered(messages: Conversation) -> Conversation:
    """One system message of those at the start and every developer's."""
    start = next((place for place, one in enumerate(messages) if one["role"] not in _INSTRUCTING), len(messages))
    instructions = messages[:start] + [one for one in messages[start:] if one["role"] == "developer"]
    others = [one for one in messages[start:] if one["role"] != "developer"]
    return [_joined(instructions, "system"), *others] if instructions else messages


def _in_first_message(messages: Conversation) -> Conversation:
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    return [_joined(messages[:2], "user"), *messages[2:]]


def _joined(messages: Conversation, role: str) -> dict[str, Any]:
    return messages[0] | {"role": role, "content": "\n\n".join(filter(None, (one["content"] for one in messages)))}


def _as_tool_results(messages: Conversation) -> Conversation:
    """`function` is the older name of `tool`. Such a message names its function, and not its call."""
    arranged: Conversation = []
    unanswered: Conversation = []
    for message in messages:
        if message["role"] == "function":
            call = next((one for one in unanswered if one["function"]["name"] == message.get("name")), {})
            unanswered = [one for one in unanswered if one is not call]
            message = ({"tool_call_id": call["id"]} if "id" in call else {}) | message | {"role": "tool"}
        unanswered = message.get("tool_calls", unanswered)
        arranged.append(message)
    return arranged
