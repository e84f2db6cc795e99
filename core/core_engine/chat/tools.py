"""Tools and earlier calls in the forms that templates need, even a template that knows none."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from core_engine.chat.formats.description import CallFormat
from core_engine.chat.formats.writing import written_calls
from core_engine.chat.messages import Conversation


@functools.lru_cache(8)
def takes_tools(template: str) -> bool:
    """Whether a template reads the variable `tools`. Some have the word only in their text, or as a message's field."""
    from jinja2 import Environment

    words = [word for _, kind, word in Environment().lex(template) if kind in ("name", "operator")]
    return any(word == "tools" and before != "." for before, word in itertools.pairwise(["", *words]))


def writes_calls(template: str) -> bool:
    return "tool_calls" in template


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


def with_arguments(messages: Conversation, convert: Callable[[Any], Any]) -> Conversation:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(converted, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def with_ids(messages: Conversation, form: str) -> Conversation:
    """Clients bring ids of any form. Each gets one that the template takes, and the same in every later request."""
    renamed: dict[Any, str] = {}
    numbers = itertools.count()

    def named(call: dict[str, Any]) -> dict[str, Any]:
        index = str(next(numbers))
        given = str(call.get("id", index))
        id = given if re.fullmatch("[A-Za-z0-9]{9}", given) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        renamed[given] = form.replace("{id}", id).replace("{index}", index).replace("{name}", call["function"]["name"])
        return call | {"id": renamed[given]}

    def rewritten(message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(named, message["tool_calls"]))}
        id = renamed.get(str(message.get("tool_call_id")))
        return message | {"tool_call_id": id} if id else message

    return list(map(rewritten, messages))


def as_object(arguments: Any) -> Any:
    """Arguments that a model got wrong stay as it wrote them."""
    try:
        return json.loads(arguments)
    except (TypeError, ValueError, RecursionError):
        return arguments


def as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def with_guide(messages: Conversation, tools: list[Any], form: CallFormat) -> Conversation:
    """For a template that knows no tools. They go into the first message, because some refuse a system message."""
    example = written_calls(form, [{"function": {"name": "the function's name", "arguments": {}}}])
    listed = json.dumps(tools, ensure_ascii=False)
    guide = f"You can call these functions:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"
    return [messages[0] | {"content": f"{guide}\n\n{messages[0]['content']}"}, *messages[1:]]


def calls_as_text(messages: Conversation, form: CallFormat) -> Conversation:
    def spelled(message: dict[str, Any]) -> dict[str, Any]:
        parts = [message["content"], written_calls(form, message["tool_calls"])]
        return {"role": message["role"], "content": "\n".join(filter(None, parts))}

    return [spelled(message) if "tool_calls" in message else message for message in messages]


def results_as_text(messages: Conversation, role: str = "tool") -> Conversation:
    """One user's turn for all that follow a call, because many templates insist that roles alternate."""

    def text(one: dict[str, Any]) -> str:
        return f"<tool_response>\n{one['content']}\n</tool_response>" if one["role"] == role else str(one["content"])

    spelled: Conversation = []
    for _, group in itertools.groupby(messages, lambda message: message["role"] in ("user", role)):
        run = list(group)
        has_results = any(message["role"] == role for message in run)
        spelled += [{"role": "user", "content": "\n".join(map(text, run))}] if has_results else run
    return spelled


def one_call_each(messages: Conversation) -> Conversation:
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
            singles.append(({"role": message["role"], "content": ""} if place else message) | {"tool_calls": [call]})
            singles += results[place : place + 1]
        singles += results[len(calls) :]
    return singles
