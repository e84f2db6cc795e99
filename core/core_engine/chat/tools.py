"""How models write tool calls, and how tools reach a model whose template knows none."""

import functools
import itertools
import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    opener: str
    """What comes before a call. If empty, calls can only begin the reply."""
    closer: str
    bare_names: bool = False
    """A call may be its function's name followed by the arguments."""


HERMES = CallFormat("<tool_call>", "</tool_call>")
MISTRAL = CallFormat("[TOOL_CALLS]", "]", bare_names=True)
BARE_JSON = CallFormat("", "]")
"""Llama 3's format, and the one that a forced call is held to."""

PARSERS = {"hermes": HERMES, "llama3_json": BARE_JSON, "mistral": MISTRAL}


@functools.lru_cache(8)
def takes_tools(template: str) -> bool:
    """Whether a template reads the variable `tools`. Some have the word only in their text, or as a message's field."""
    from jinja2 import Environment

    words = [word for _, kind, word in Environment().lex(template) if kind in ("name", "operator")]
    return any(word == "tools" and before != "." for before, word in itertools.pairwise(["", *words]))


def needs_spelling_out(template: str, messages: list[dict[str, Any]], *, has_tools: bool) -> bool:
    """Whether the template would lose the tools, or the calls that were made."""
    loses_calls = "tool_calls" not in template and any(message.get("tool_calls") for message in messages)
    return (has_tools or loses_calls) and not takes_tools(template)


def format_of(template: str) -> CallFormat | None:
    """The format that a chat template teaches its model, if it is a known one."""
    if HERMES.opener in template and "<function=" not in template and "<arg_key>" not in template:  # those hold XML
        return HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return BARE_JSON
    return None


def spell_out(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: write them, and earlier calls, into the messages in the Hermes format."""
    spelled = []
    for from_user, group in itertools.groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if from_user and any(message["role"] == "tool" for message in run):
            # One turn for all the results, because many templates insist that roles alternate.
            spelled.append({"role": "user", "content": "\n".join(map(_spelled_content, run))})
        else:
            spelled += [
                {"role": message["role"], "content": _spelled_content(message)} if "tool_calls" in message else message
                for message in run
            ]
    if tools:
        example = _tagged("tool_call", {"name": "the function's name", "arguments": {}})
        guide = f"You can call these functions:\n{_tagged('tools', tools)}\nTo call one, write:\n{example}"
        # Into the first message, because some templates refuse a system message.
        spelled[0] = {**spelled[0], "content": f"{guide}\n\n{spelled[0]['content']}"}
    return spelled


def one_call_each(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For Llama 3's templates, which refuse a message with several calls."""
    return [
        single
        for message in messages
        for single in [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
    ]


def _spelled_content(message: dict[str, Any]) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    calls = [_tagged("tool_call", call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def _tagged(tag: str, value: object) -> str:
    return f"<{tag}>\n{json.dumps(value, ensure_ascii=False)}\n</{tag}>"
