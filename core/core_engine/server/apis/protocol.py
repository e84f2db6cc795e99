"""The bodies of the completion and tokenizer routes: OpenAI's fields and vLLM's. The engine checks most ranges."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from core_engine.chat.messages import plain_role
from core_engine.config import sampling
from core_engine.contracts.errors import RequestError
from core_engine.server import settings as limits
from core_engine.server.fields import (
    Body,
    GenerationRequest,
    Items,
    JsonObject,
    LogprobCount,
    ModelRequest,
    ToolName,
    one_complaint,
    refuse_near_misses,
)
from core_engine.server.foreign_fields import (
    UNSUPPORTED_IN_FUNCTIONS,
    UNSUPPORTED_IN_TOOLS,
    is_thinking_switch,
    refuse_unsupported,
)


class JsonSchema(Body):
    name: str | None = None
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(Body):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: JsonObject | None = Field(None, alias="schema")
    """Where llama.cpp takes it."""
    name: str | None = None
    description: str | None = None
    strict: bool = True

    @property
    def schemas(self) -> list[JsonObject]:
        places = [self.json_schema.definition if self.json_schema else None, self.definition or None]
        return [schema for schema in places if schema is not None]

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.schemas:
            raise ValueError("the type json_schema needs the field json_schema")
        if self.type == "text" and self.schemas:
            raise ValueError("the type text takes no schema; use the type json_schema")
        return self


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    # vLLM's clients send these at their defaults.
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GenerationRequest):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_new_tokens: int | None = None
    max_output_tokens: int | None = None
    n_predict: int | None = None
    num_predict: int | None = None
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    grammar: str | None = None
    json_schema: JsonObject | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def token_limit(self) -> int | None:
        """The lowest that the request states. In llama.cpp's n_predict and Ollama's num_predict, -1 sets none."""
        stated = [self.max_tokens, self.max_completion_tokens, self.max_new_tokens, self.max_output_tokens]
        stated += [limit for limit in (self.n_predict, self.num_predict) if limit != -1]
        return min((limit for limit in stated if limit is not None), default=None)

    @model_validator(mode="after")
    def _refuse_what_was_meant_as_a_field(self) -> Self:
        refuse_misplaced(self)
        return self


class CompletionRequest(ChoicesRequest):
    prompt: (
        str
        | Items[StrictInt]
        | Annotated[Items[str], Field(max_length=limits.MAX_PROMPTS)]
        | Annotated[Items[Items[StrictInt]], Field(max_length=limits.MAX_PROMPTS)]
    )
    logprobs: LogprobCount | None = None
    add_special_tokens: bool = True

    _explain = one_complaint("prompt", f"give text, token ids, or a list of up to {limits.MAX_PROMPTS} of either")


class FunctionCall(Body):
    name: str
    arguments: str | JsonObject = "{}"


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class TextPart(Body):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ImageUrl(Body):
    url: str
    detail: str | None = None


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class Message(Body):
    model_config = ConfigDict(extra="allow")  # templates read fields such as name and reasoning_content

    role: Annotated[str, AfterValidator(plain_role)]
    content: str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    refusal: str = ""
    tool_calls: Items[ToolCall] | None = None

    _explain = one_complaint(
        "content", "give a string or a list of text and image_url parts; this server reads no others"
    )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool"):
            raise ValueError("the message needs content")
        return self


class Function(Body):
    model_config = ConfigDict(extra="allow")  # templates read keys such as return

    name: ToolName
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False
    defer_loading: Literal[False] = Field(False, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _keeps_its_schema(cls, data: Any) -> Any:
        """Under another name it would be dropped, and the function would take no arguments."""
        if isinstance(data, dict) and data.get("parameters") is None:
            refuse_unsupported(data, UNSUPPORTED_IN_FUNCTIONS)
            refuse_near_misses([name for name in data if name not in cls.model_fields], ["parameters"])
        return data


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function
    defer_loading: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _has_nothing_misplaced(cls, data: Any) -> Any:
        if isinstance(data, dict):
            refuse_unsupported(data, UNSUPPORTED_IN_TOOLS)
        return data


class Conversation(ModelRequest):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None

    @model_validator(mode="after")
    def _has_few_enough_calls(self) -> Self:
        """For some templates each call becomes a message."""
        if sum(len(message.tool_calls or ()) for message in self.messages) > limits.MAX_MESSAGES:
            raise ValueError(f"messages has more than {limits.MAX_MESSAGES} tool calls")
        return self


class ChatRequest(Conversation, ChoicesRequest):
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False

    _explain = one_complaint(
        "tool_choice",
        'give none, auto, required or {"type": "function", "function": {"name": NAME}}; to allow some, send only those',
    )


class TokenizeRequest(Conversation):
    prompt: str | None = None
    messages: Annotated[Items[Message], Field(max_length=limits.MAX_MESSAGES)] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeRequest(ModelRequest):
    tokens: Items[StrictInt]


def refuse_misplaced(body: ModelRequest) -> None:
    """Fields of the two completion routes, and other libraries' ways to ask for reasoning."""
    extra = body.model_extra or {}
    for name in body.unknown_fields:
        for route, other in (("completions", CompletionRequest), ("chat/completions", ChatRequest)):
            if (field := other.model_fields.get(name)) and extra[name] != field.default:
                raise ValueError(f"{name} is not supported on this route; it is a field of /v1/{route}")
        if is_thinking_switch(name, extra[name]):
            raise ValueError(f"{name} is not supported: use reasoning_effort or chat_template_kwargs")


def requested_structure(body: ChoicesRequest) -> sampling.StructuredOutputs | None:
    """The one constraint that a request states, in any of its spellings."""
    forms = [(kind, getattr(body, f"guided_{kind}")) for kind in ("json", "regex", "choice", "grammar")]
    forms += [("grammar", body.grammar or None), ("json", body.json_schema)]
    if body.structured_outputs:
        forms += body.structured_outputs.model_dump(by_alias=True, exclude_defaults=True).items()
    if body.response_format:
        forms += [("json", schema) for schema in body.response_format.schemas]
        if body.response_format.type == "json_object" and all(kind != "json" or one is None for kind, one in forms):
            forms.append(("json_object", True))
    stated = [(kind, value) for kind, value in forms if value is not None]
    if len(stated) > 1:
        raise RequestError(f"give one kind of structured output, not {' and '.join(kind for kind, _ in stated)}")
    return sampling.StructuredOutputs(**dict(stated)) if stated else None
