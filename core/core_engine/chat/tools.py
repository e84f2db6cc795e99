"""How models write tool calls, and how tools reach a model whose template knows none."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping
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


def format_of(template: str) -> CallFormat | None:
    """The format that a chat template teaches its model, if it is a known one."""
    if HERMES.opener in template and "<function=" not in template and "<arg_key>" not in template:  # those hold XML
        return HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return BARE_JSON
    return None


def plain_tool(tool: Any) -> Any:
    """A function's keys in the order that models were trained on, less those that are meant for the engine."""
    tool = tool.model_dump() if hasattr(tool, "model_dump") else tool
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        return tool
    function = {**dict.fromkeys(("name", "description", "parameters")), **tool["function"], "strict": None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def with_every_key(tool: Any) -> Any:
    """For templates that need the keys that OpenAI's form leaves optional."""
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        return tool
    return {**tool, "function": {"name": "", "description": "", "parameters": {}, **tool["function"]}}


def with_arguments(messages: list[dict[str, Any]], convert: Callable[[Any], Any]) -> list[dict[str, Any]]:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(converted, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def as_object(arguments: Any) -> Any:
    """Arguments that a model got wrong stay as it wrote them."""
    try:
        return json.loads(arguments)
    except (TypeError, ValueError, RecursionError):
        return arguments


def as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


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
    """For templates that take one call in a message, as Llama 3's and gpt-oss's do. Its result follows each."""
    singles, waiting = [], messages[::-1]
    while waiting:
        message = waiting.pop()
        if not (calls := message.get("tool_calls")):
            singles.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        by_id = {result.get("tool_call_id"): result for result in results}
        if len(by_id) == len(results) and by_id.keys() == {call.get("id") for call in calls}:
            results = [by_id[id] for id in dict.fromkeys(call.get("id") for call in calls)]
        for place, call in enumerate(calls):
            singles.append(message | {"tool_calls": [call], "content": "" if place else message["content"]})
            singles += results[place : place + 1]
        singles += results[len(calls) :]
    return singles


def _spelled_content(message: dict[str, Any]) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    calls = [_tagged("tool_call", call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def _tagged(tag: str, value: object) -> str:
    return f"<{tag}>\n{json.dumps(value, ensure_ascii=False)}\n</{tag}>"
