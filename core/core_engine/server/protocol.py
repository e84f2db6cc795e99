"""Request bodies: OpenAI's fields and vLLM's additions. Ranges that the engine checks are not repeated here."""

from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from core_engine.chat.messages import plain_role
from core_engine.server import settings as limits
from core_engine.server.foreign_fields import (
    HARMLESS,
    UNSUPPORTED,
    UNSUPPORTED_IN_FUNCTIONS,
    UNSUPPORTED_IN_TOOLS,
    is_thinking_switch,
    refuse_unsupported,
    under_our_names,
)
from core_engine.spelling import misspelt

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Samples = Annotated[int, Field(ge=1, le=limits.MAX_SAMPLES)]
LogprobCount = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
JsonObject = dict[str, Any]


def _one_complaint(field: str, message: str) -> Any:
    """For a field of several forms, in place of a complaint about each."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValueError:
            raise ValueError(message) from None

    return field_validator(field, mode="wrap")(validate)


def _refuse_near_misses(unknown: Collection[str], known: Collection[str]) -> None:
    if len(unknown) > limits.MAX_UNKNOWN_FIELDS:
        raise ValueError(f"there are {len(unknown)} unknown fields; the limit is {limits.MAX_UNKNOWN_FIELDS}")
    for name in unknown:
        if meant := misspelt(name, known):
            raise ValueError(f"there is no field {name[:100]!r}; did you mean {meant!r}?")


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class ModelRequest(Body):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    @property
    def unknown_fields(self) -> list[str]:
        return [name for name in self.model_extra or () if name not in HARMLESS and name not in UNSUPPORTED]

    @model_validator(mode="after")
    def _refuse_what_would_change_the_answer(self) -> Self:
        refuse_unsupported(self.model_extra or {}, UNSUPPORTED)
        _refuse_near_misses(self.unknown_fields, type(self).model_fields)
        return self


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


class SamplingFields(Body):
    """Passed to `SamplingParams` under the same names, if given."""

    n: Samples = 1
    best_of: Samples | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=limits.MAX_STOPS)] | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=limits.MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(max_length=limits.MAX_BIASES)] | None = None
    prompt_logprobs: LogprobCount | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None

    _explain_stop = _one_complaint(
        "stop", f"give up to {limits.MAX_STOPS} strings of up to {limits.MAX_STOP_CHARACTERS} characters"
    )

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, biases: Any) -> Any:
        """pydantic 2.12 cannot stop at a dict's first bad entry, and would describe millions of them."""
        if isinstance(biases, dict) and len(biases) > limits.MAX_BIASES:
            raise ValueError(f"give up to {limits.MAX_BIASES} entries")
        return biases


class GenerationRequest(ModelRequest, SamplingFields):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_new_tokens: int | None = None
    max_output_tokens: int | None = None
    n_predict: int | None = None
    num_predict: int | None = None
    do_sample: bool | None = None
    repeat_last_n: int = -1
    stream: bool = False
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
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    request_id: Annotated[str, Field(pattern=r"^[!-~]{1,128}$")] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    user: str | None = None

    @property
    def token_limit(self) -> int | None:
        """The lowest that the request states. In llama.cpp's n_predict and Ollama's num_predict, -1 sets none."""
        stated = [self.max_tokens, self.max_completion_tokens, self.max_new_tokens, self.max_output_tokens]
        stated += [limit for limit in (self.n_predict, self.num_predict) if limit != -1]
        return min((limit for limit in stated if limit is not None), default=None)

    @model_validator(mode="before")
    @classmethod
    def _read_other_names(cls, data: Any) -> Any:
        return under_our_names(data) if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _refuse_what_was_meant_as_a_field(self) -> Self:
        extra = self.model_extra or {}
        for name in self.unknown_fields:
            for route, other in (("completions", CompletionRequest), ("chat/completions", ChatRequest)):
                if (field := other.model_fields.get(name)) and extra[name] != field.default:
                    raise ValueError(f"{name} is not supported on this route; it is a field of /v1/{route}")
            if is_thinking_switch(name, extra[name]):
                raise ValueError(f"{name} is not supported: use reasoning_effort or chat_template_kwargs")
        return self


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | Items[StrictInt]
        | Annotated[Items[str], Field(max_length=limits.MAX_PROMPTS)]
        | Annotated[Items[Items[StrictInt]], Field(max_length=limits.MAX_PROMPTS)]
    )
    logprobs: LogprobCount | None = None
    add_special_tokens: bool = True

    _explain = _one_complaint("prompt", f"give text, token ids, or a list of up to {limits.MAX_PROMPTS} of either")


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


class Message(Body):
    model_config = ConfigDict(extra="allow")  # templates read fields such as name and reasoning_content

    role: Annotated[str, AfterValidator(plain_role)]
    content: str | Items[TextPart] = ""
    refusal: str = ""
    tool_calls: Items[ToolCall] | None = None

    _explain = _one_complaint("content", "give a string or a list of text parts; this server reads only text")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool"):
            raise ValueError("the message needs content")
        return self


class Function(Body):
    model_config = ConfigDict(extra="allow")  # templates read keys such as return

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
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
            _refuse_near_misses([name for name in data if name not in cls.model_fields], ["parameters"])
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


class ChatRequest(Conversation, GenerationRequest):
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False

    _explain = _one_complaint(
        "tool_choice", "give none, auto, required, or one function; to allow some, send only those"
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
