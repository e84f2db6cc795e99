"""How models write tool calls, and the grammar that makes any model write one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core_engine.engine.grammar import prepared_schema
from core_engine.server.protocol import Function


@dataclass(frozen=True)
class CallFormat:
    opener: str
    """What comes before a call. If empty, calls can only begin the reply."""
    closer: str
    special_tokens: bool = False
    """The markers are special tokens, which decoding must keep."""


HERMES = CallFormat("<tool_call>", "</tool_call>")
MISTRAL = CallFormat("[TOOL_CALLS]", "]", special_tokens=True)
BARE_JSON = CallFormat("", "]")
"""Llama 3's format, and the one that `call_grammar` enforces."""

PARSERS = {"hermes": HERMES, "llama3_json": BARE_JSON, "mistral": MISTRAL}


def format_of(template: str) -> CallFormat | None:
    """The format that a chat template teaches its model, if it is a known one."""
    if HERMES.opener in template and "<function=" not in template and "<arg_key>" not in template:  # those hold XML
        return HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return BARE_JSON
    return None


def call_grammar(
    functions: Sequence[Function], *, several: bool, or_answer: Mapping[str, Any] | str | None = None
) -> str:
    """Lark for a JSON list of calls, or else for an answer that fits the schema `or_answer`."""
    rules = [
        "start: calls" if or_answer is None else f"start: calls | %json {prepared_schema(or_answer)}",
        'calls: "[" call (", " call)* "]"' if several else 'calls: "[" call "]"',
        "call: " + " | ".join(f"call{number}" for number in range(len(functions))),
    ]
    for number, function in enumerate(functions):
        head = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        # Each schema is compiled apart, so that its references resolve against its own root.
        rules.append(f'call{number}: {head} %json {prepared_schema(_arguments_schema(function.parameters))} "}}"')
    return "\n".join(rules)


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters it lists, unless its schema says otherwise."""
    composed = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return {"type": "object", "additionalProperties": bool(composed), **parameters}


def spell_out(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: write them, and earlier calls, into the messages in the Hermes format."""
    spelled = []
    for message in messages:
        calls = [_tagged("tool_call", call["function"]) for call in message.get("tool_calls", ())]
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif calls:
            message = {"role": message["role"], "content": "\n".join([message["content"], *calls]).lstrip()}
        spelled.append(message)
    if tools:
        example = _tagged("tool_call", {"name": "the function's name", "arguments": {}})
        guide = f"You can call these functions:\n{_tagged('tools', tools)}\nTo call one, write:\n{example}"
        # Into the first message, because some templates refuse a system message.
        spelled[0] = {**spelled[0], "content": f"{guide}\n\n{spelled[0]['content']}"}
    return spelled


def _tagged(tag: str, value: object) -> str:
    return f"<{tag}>\n{json.dumps(value, ensure_ascii=False)}\n</{tag}>"
