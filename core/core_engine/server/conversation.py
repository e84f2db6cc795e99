"""From OpenAI's messages to the text that the model reads."""

from core_engine.chat.template import ChatPrompt
from core_engine.chat.tools import HERMES, PARSERS, CallFormat, format_of, takes_tools
from core_engine.contracts.errors import RequestError
from core_engine.server.protocol import Conversation
from core_engine.server.service import Service


def render(service: Service, body: Conversation) -> ChatPrompt:
    variables = dict(body.chat_template_kwargs)
    if body.enable_thinking is not None:
        variables.setdefault("enable_thinking", body.enable_thinking)
    if body.reasoning_effort:
        variables.setdefault("reasoning_effort", body.reasoning_effort)
        variables.setdefault("enable_thinking", body.reasoning_effort != "none")

    return service.engine.prompts.templates.render(
        [message.model_dump() for message in body.messages],
        chat_template=_template(service, body),
        tools=[tool.model_dump(exclude_unset=True) for tool in body.tools] or None,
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


def _template(service: Service, body: Conversation) -> str:
    try:
        return str(service.engine.tokenizer.get_chat_template(service.settings.chat_template, body.tools or None))
    except ValueError as error:
        remedy = "start the server with --chat-template, or use /v1/completions"
        raise RequestError(f"this model has no chat template; {remedy}") from error
