"""The body of /v1/messages, and its meaning as a chat request."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from core_engine.chat.request import ChatRequest, NamedTool, ToolChoice
from core_engine.config.sampling import StructuredOutputs
from core_engine.server import settings as limits
from core_engine.server.answer import Json
from core_engine.server.apis.turn import (
    HOSTED,
    ONLY_TEXT,
    Settings,
    Transcript,
    TurnRequest,
    content_of,
    function_tool,
    image_part,
    of_type,
    or_text,
)
from core_engine.server.errors import ApiError
from core_engine.server.fields import Body, Items, JsonObject, ToolName
from core_engine.server.foreign_fields import HARMLESS, UNSUPPORTED, Unsupported

NO_THREADS = "thread_unsupported_request"
"""The SDK's tool runner asks for a thread, and goes on without one when it reads this code."""
_OMITTED = "omitted:"
_BILLING = "x-anthropic-billing-header:"
"""Begins a system block of Claude Code's that is meant for the server. It varies, and would defeat the prefix cache."""
_AS_TEXT = or_text(lambda text: {"type": "text", "text": text})


def signature(omitted: str) -> str:
    """Nothing is signed. Thinking that the client chose not to see travels in it, and comes back with the next turn."""
    return _OMITTED + b64encode(omitted.encode()).decode() if omitted else "unsigned"


class TextBlock(Body):
    type: Literal["text"]
    text: str


class Base64Source(Body):
    data: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[Base64Source, of_type("image source", ["base64"], "nothing is fetched; send the file as base64")]

    @property
    def part(self) -> Json:
        return image_part(f"data:;base64,{self.source.data}")


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        if not self.thinking and self.signature.startswith(_OMITTED):
            with suppress(ValueError):
                return b64decode(self.signature.removeprefix(_OMITTED)).decode()
        return self.thinking


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolReference(Body):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


ResultBlock = Annotated[
    TextBlock | ImageBlock | ToolReference,
    Field(discriminator="type"),
    of_type("block", ("text", "image", "tool_reference"), ONLY_TEXT),
]


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[ResultBlock], _AS_TEXT] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def result(self) -> str | list[Json]:
        """Templates have no place for a failure but the text."""
        content = content_of([block.part if block.type == "image" else block.text for block in self.content])
        if not self.is_error and self.status != "failed":
            return content
        return f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error:"}, *content]


Block = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUse | ToolResult,
    Field(discriminator="type"),
    of_type("block", ("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"), ONLY_TEXT),
]


class Message(Settings):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], Field(max_length=limits.MAX_MESSAGES), _AS_TEXT]

    @model_validator(mode="after")
    def _has_its_roles_blocks(self) -> Self:
        for block in self.content:
            role = "user" if block.type in ("tool_result", "image") else "assistant"
            if block.type != "text" and self.role != role:
                raise ValueError(f"a {block.type} block belongs in a message with the role {role}")
        return self


class Tool(Body):
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    input_examples: Items[JsonObject] = []
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: tuple[Literal["direct"]] = ("direct",)

    def offered(self) -> Json:
        examples = [f"Example: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join([self.description or "", *examples]) if examples else self.description
        return function_tool(self.name, description, self.input_schema, strict=self.strict)


def _not_openais(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") == "function":
        raise ValueError(
            "this is OpenAI's form; on this route a tool has name, description and input_schema, and no type"
        )
    return tool


class Choice(Settings):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool and the field name go together")
        return self

    def meant(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(self.name or "")
        return "required" if self.type == "any" else self.type


class Thinking(Settings):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class Format(Settings):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Settings):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class CountTokensRequest(TurnRequest):
    unsupported = {
        **UNSUPPORTED,
        "compaction": Unsupported("this server compacts nothing; shorten the messages"),
        "container": Unsupported(HOSTED),
        "context_management": Unsupported(
            "this server edits no conversation; shorten the messages",
            ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        ),
        "fallbacks": Unsupported("this server has one model"),
        "mcp_servers": Unsupported(HOSTED),
        "output_format": Unsupported("use output_config.format"),
        "response_format": Unsupported("use output_config.format"),
        "resumption": Unsupported("send the request again"),
    }
    harmless = HARMLESS | {
        *("billing_policy", "cache_control", "diagnostics", "fallback_credit_token", "inference_geo"),
        *("server_timeout_minutes", "speed", "user_profile_id", "workspace_id"),
    }

    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    system: Annotated[Items[Annotated[TextBlock, of_type("block", ["text"], ONLY_TEXT)]], _AS_TEXT] = []
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[
        Items[Annotated[Tool, of_type("tool", ["custom"], HOSTED, default="custom"), BeforeValidator(_not_openais)]],
        Field(max_length=limits.MAX_TOOLS),
    ] = []
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    thread: JsonObject | None = None

    @model_validator(mode="after")
    def _has_few_enough_messages(self) -> Self:
        for kind, what in (("tool_result", "tool results"), ("tool_use", "tool calls")):
            if sum(block.type == kind for message in self.messages for block in message.content) > limits.MAX_MESSAGES:
                raise ValueError(f"messages has more than {limits.MAX_MESSAGES} {what}")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    def structure(self) -> StructuredOutputs | None:
        return StructuredOutputs(json=self.output_config.format.definition) if self.output_config.format else None

    def budget(self) -> dict[str, Any]:
        tokens = self.thinking.budget_tokens if self.thinking else None
        return {} if tokens is None else {"thinking_token_budget": tokens}

    def chat_request(self) -> ChatRequest:
        if self.thread is not None:
            raise ApiError(400, "thread is not supported: send the whole conversation", code=NO_THREADS)
        messages = self._conversation()
        last = messages[-1] if messages else {}
        if last.get("role") == "assistant" and not any(map(last.get, ("content", "reasoning", "tool_calls"))):
            messages.pop()  # an empty beginning is none
            last = {}
        is_begun = last.get("role") == "assistant" and "tool_calls" not in last
        loaded = self._referred_to() | {self.tool_choice.name}
        return ChatRequest(
            messages=messages,
            tools=[tool.offered() for tool in self.tools if not tool.defer_loading or tool.name in loaded],
            tool_choice=self.tool_choice.meant(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            enable_thinking=self.thinking.type != "disabled" if self.thinking else None,
            reasoning_effort=self.output_config.effort,
            chat_template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
        )

    def _conversation(self) -> list[Json]:
        transcript = Transcript()
        if system := "\n".join(block.text for block in self.system if not _is_for_the_server(block.text)):
            transcript.say("system", system)
        # In this API, messages in a row with one role are one turn.
        for role, turn in groupby(self.messages, lambda message: message.role):
            blocks = [block for message in turn for block in message.content]
            for block in blocks:
                match block:
                    case ThinkingBlock():
                        transcript.think(block.text)
                    case ToolUse():
                        transcript.call(block.id, block.name, block.input)
                    case ToolResult():
                        remedy = "send the assistant's message with that tool_use first"
                        transcript.answer_call(block.tool_use_id, block.result, remedy)
            said = [block for block in blocks if isinstance(block, TextBlock | ImageBlock)]
            if said or not blocks:
                transcript.say(role, content_of([one.part if one.type == "image" else one.text for one in said]))
        return transcript.messages

    def _referred_to(self) -> set[str]:
        results = (block for message in self.messages for block in message.content if block.type == "tool_result")
        return {block.tool_name for result in results for block in result.content if block.type == "tool_reference"}


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[int, Field(ge=1)]


def _is_for_the_server(text: str) -> bool:
    return text.startswith(_BILLING) and "\n" not in text.strip()
