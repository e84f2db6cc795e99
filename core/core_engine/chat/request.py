"""A chat request in no dialect's terms, and what the operator chooses for all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from core_engine.chat.messages import Messages
from core_engine.contracts.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    chat_template: str | None = None
    """In place of the model's."""
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None
    """A format's name, or a file that describes one. By default the template tells."""
    reasoning_parser: str | None = None


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


def tool_choice_of(given: Any) -> ToolChoice:
    """From OpenAI's form."""
    if given in ("none", "auto", "required"):
        return cast(ToolChoice, given)
    function = given.get("function") if isinstance(given, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("name"), str):
        return NamedTool(function["name"])
    raise RequestError('tool_choice must be "none", "auto", "required" or {"function": {"name": ...}}')


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """The output's format, the stops and the reasoning budget are in the `SamplingParams` that go with it."""

    messages: Messages
    """As in OpenAI's Chat Completions, and so are the tools. An assistant's message may have `reasoning`."""
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
