"""From OpenAI's messages to the text that the model reads."""

import contextlib
import json
from typing import Any

from core_engine.chat.template import ChatPrompt
from core_engine.chat.tools import (
    BARE_JSON,
    HERMES,
    PARSERS,
    CallFormat,
    format_of,
    one_call_each,
    spell_out,
    takes_tools,
)
from core_engine.contracts.errors import RequestError
from core_engine.server.protocol import Conversation, Message
from core_engine.server.service import Service


def render(service: Service, body: Conversation) -> ChatPrompt:
    messages = [_template_message(message) for message in body.messages]
    tools = [{"type": "function", "function": tool.function.model_dump(exclude={"strict"})} for tool in body.tools]
    template = _template(service, body)
    if tools or any(message.tool_calls or message.role == "tool" for message in body.messages):
        if not takes_tools(template) and (tools or "tool_calls" not in template):
            messages, tools = spell_out(messages, tools), []
        elif format_of(template) is BARE_JSON:
            messages = one_call_each(messages)

    variables = dict(body.chat_template_kwargs)
    if body.reasoning_effort:
        variables.setdefault("reasoning_effort", body.reasoning_effort)
        variables.setdefault("enable_thinking", body.reasoning_effort != "none")

    return service.engine.prompts.templates.render(
        messages,
        chat_template=template,
        tools=tools or None,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=variables,
    )


def native_call_format(service: Service, body: Conversation) -> CallFormat:
    """How the model writes a call when it is left to choose."""
    if service.settings.tool_call_parser:
        return PARSERS[service.settings.tool_call_parser]
    template = _template(service, body)
    if call_format := (format_of(template) if takes_tools(template) else HERMES):
        return call_format
    raise RequestError(
        "tool_choice 'auto' needs to know how this model writes calls, and its template shows no known format; "
        "use 'required' or name a function, or start the server with --tool-call-parser"
    )


def text_of(message: Message) -> str:
    if isinstance(message.content, str):
        return message.content or message.refusal
    return "\n".join(part.text for part in message.content)


def _template(service: Service, body: Conversation) -> str:
    try:
        return str(service.engine.tokenizer.get_chat_template(service.settings.chat_template, body.tools or None))
    except ValueError as error:
        remedy = "start the server with --chat-template, or use /v1/completions"
        raise RequestError(f"this model has no chat template; {remedy}") from error


def _template_message(message: Message) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role
    fields = {**(message.model_extra or {}), "role": role, "content": text_of(message)}
    if "reasoning" in fields:  # replies carry both names, and templates read this one
        fields.setdefault("reasoning_content", fields["reasoning"])
    if message.tool_calls:
        fields["tool_calls"] = [call.model_dump() for call in message.tool_calls]
        for function in (call["function"] for call in fields["tool_calls"]):
            # Templates expect an object. Arguments that a model got wrong stay as it wrote them.
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"] or "{}")
    return fields
