"""The body of /v1/responses, and its meaning as a chat request."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Discriminator, Field, Tag, model_validator

from core_engine.chat.request import ChatRequest, NamedTool, ToolChoice
from core_engine.config.sampling import StructuredOutputs
from core_engine.contracts.errors import RequestError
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
from core_engine.server.fields import Body, Items, JsonObject, ToolName, one_complaint, refuse_near_misses
from core_engine.server.foreign_fields import (
    HARMLESS,
    UNSUPPORTED,
    UNSUPPORTED_IN_FUNCTIONS,
    Unsupported,
    refuse_unsupported,
)

_LOGPROBS = "/v1/chat/completions gives logprobs"
_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class TextPart(Body):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_AS_TEXT = or_text(lambda text: {"type": "input_text", "text": text})
Content = Annotated[Items[Annotated[TextPart, of_type("content", _TEXT_TYPES, ONLY_TEXT)]], _AS_TEXT]


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str
    detail: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _names_no_file(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("file_id"):
            raise ValueError("file_id is not supported: this server stores no files; send a data: URL as image_url")
        return data


MixedContent = Annotated[
    Items[
        Annotated[
            Annotated[TextPart, Tag("text")] | Annotated[ImagePart, Tag("image")],
            Discriminator(lambda part: "image" if isinstance(part, dict) and part["type"] == "input_image" else "text"),
            of_type("content", (*_TEXT_TYPES, "input_image"), ONLY_TEXT),
        ]
    ],
    _AS_TEXT,
]


def _joined(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def _content(parts: list[TextPart | ImagePart]) -> str | list[Json]:
    return content_of(
        [one.text if isinstance(one, TextPart) else image_part(one.image_url, one.detail) for one in parts]
    )


def qualified(namespace: str | None, name: str) -> str:
    """What the model calls a function."""
    return f"{namespace}.{name}" if namespace else name


class Message(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: MixedContent

    def add_to(self, transcript: Transcript) -> None:
        transcript.say(self.role, _content(self.content))


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Content = []
    summary: Content = []

    def add_to(self, transcript: Transcript) -> None:
        transcript.think(_joined(self.content or self.summary))


class FunctionCall(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.call(self.call_id, qualified(self.namespace, self.name), self.arguments)


class FunctionCallOutput(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: MixedContent

    def add_to(self, transcript: Transcript) -> None:
        remedy = "give the function_call's call_id, and send that item first or set previous_response_id"
        transcript.answer_call(self.call_id, _content(self.output), remedy)


class ItemReference(Body):
    type: Literal["item_reference"]
    id: str


OutputItem = Annotated[Message | ReasoningItem | FunctionCall, Field(discriminator="type")]
Item = Annotated[
    Message | ReasoningItem | FunctionCall | FunctionCallOutput | ItemReference,
    Field(discriminator="type"),
    of_type(
        "item",
        ("message", "reasoning", "function_call", "function_call_output", "item_reference"),
        "send messages, reasoning, function calls and their outputs",
        default=lambda item: "item_reference" if item.keys() <= {"id", "type"} else "message",
    ),
]


class Function(Body):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _has_nothing_misplaced(cls, data: Any) -> Any:
        if isinstance(data, dict):
            refuse_unsupported(data, {**UNSUPPORTED_IN_FUNCTIONS, **_UNSUPPORTED_IN_FUNCTIONS})
            refuse_near_misses([name for name in data if name not in cls.model_fields], ["parameters"])
        return data


_UNSUPPORTED_IN_FUNCTIONS = {
    "function": Unsupported("on this route, its fields stand beside type"),
    "defer_loading": Unsupported("there is no tool search; offer the function", (False,)),
    "allowed_callers": Unsupported("only the model calls functions", (["direct"],)),
}


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        Items[Annotated[Function, of_type("tool", ["function"], HOSTED)]], Field(max_length=limits.MAX_TOOLS)
    ]


Tool = Annotated[Function | Namespace, Field(discriminator="type"), of_type("tool", ("function", "namespace"), HOSTED)]


class ChosenFunction(Settings):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class AllowedTools(Settings):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[ChosenFunction]


class Format(Settings):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: JsonObject | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("the type json_schema and the field schema go together")
        if self.type == "json_schema":
            self.name = self.name or "response"
        return self


class TextSettings(Settings):
    format: Format = Format.model_validate({})
    verbosity: Literal["medium"] = "medium"

    _explain = one_complaint("verbosity", "only medium is supported; ask for the length in a message")


class ReasoningSettings(Settings):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    """The reasoning itself is sent, and no summary."""
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class ResponsesRequest(TurnRequest):
    unsupported = {
        **UNSUPPORTED,
        "background": Unsupported("stream the response", (False,)),
        "background_options": Unsupported("stream the response", ({}, {"completion_window": "soonest"})),
        "context_management": Unsupported("this server compacts nothing; shorten the input"),
        "conversation": Unsupported("use previous_response_id"),
        "max_tokens": Unsupported("use max_output_tokens"),
        "messages": Unsupported("use input"),
        "prompt": Unsupported("this server stores no prompts; use instructions and input"),
        "response_format": Unsupported("use text.format"),
        "top_logprobs": Unsupported(_LOGPROBS, (0,)),
        "truncation": Unsupported("shorten the input", ("disabled",)),
    }
    # max_tool_calls counts only hosted tools.
    harmless = HARMLESS | {
        *("access_programs", "client_metadata", "image", "max_tool_calls", "storage_routing", "stream_options")
    }

    input: Annotated[
        Items[Item], Field(max_length=limits.MAX_MESSAGES), or_text(lambda text: {"role": "user", "content": text})
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[Items[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Items[str] = []
    metadata: JsonObject = {}

    _explain = one_complaint(
        "tool_choice", 'give none, auto, required, {"type": "function", "name": NAME}, or allowed_tools with functions'
    )

    @model_validator(mode="after")
    def _asks_for_what_there_is(self) -> Self:
        if "message.output_text.logprobs" in self.include:
            raise ValueError(f"include has message.output_text.logprobs, which is not supported: {_LOGPROBS}")
        if not all(isinstance(value, str) for value in self.metadata.values()):
            raise ValueError("the values of metadata must be strings")
        if sum(1 for _ in self.functions()) > limits.MAX_TOOLS:
            raise ValueError(f"tools has more than {limits.MAX_TOOLS} functions")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens

    def functions(self) -> Iterator[tuple[Namespace | None, Function]]:
        for tool in self.tools:
            yield from [(tool, function) for function in tool.tools] if tool.type == "namespace" else [(None, tool)]

    def structure(self) -> StructuredOutputs | None:
        form = self.text.format
        if form.type == "text":
            return None
        return StructuredOutputs(json=form.definition, json_object=form.type == "json_object")

    def chat_request(self, messages: list[Json]) -> ChatRequest:
        tools, choice = self._offered()
        return ChatRequest(
            messages=[{"role": "system", "content": self.instructions}, *messages] if self.instructions else messages,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _offered(self) -> tuple[list[Json], ToolChoice]:
        tools: dict[str, Json] = {}
        for namespace, function in self.functions():
            name, description = qualified(namespace.name if namespace else None, function.name), function.description
            if name in tools:
                raise RequestError(f"two tools are named {name!r}; give each its own name")
            if namespace and namespace.description and function is namespace.tools[0]:
                description = f"{namespace.description}\n{description or ''}"
            tools[name] = function_tool(name, description, function.parameters, strict=function.strict)
        match choice := self.tool_choice:
            case ChosenFunction():
                return list(tools.values()), NamedTool(qualified(choice.namespace, choice.name))
            case AllowedTools():
                allowed = {qualified(tool.namespace, tool.name) for tool in choice.tools}
                if unknown := sorted(allowed - tools.keys()):
                    raise RequestError(f"tool_choice allows the function {unknown[0]!r}, which is not among the tools")
                return [tool for name, tool in tools.items() if name in allowed], choice.mode
        return list(tools.values()), choice
