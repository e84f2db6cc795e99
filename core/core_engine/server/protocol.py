"""Request bodies: OpenAI's fields and vLLM's additions. Ranges that the engine checks are not repeated here."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from core_engine.server import settings as limits

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Samples = Annotated[int, Field(ge=1, le=limits.MAX_SAMPLES)]
LogprobCount = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
JsonObject = dict[str, Any]

UNSUPPORTED_FIELDS = {
    "allowed_token_ids": "use logit_bias or structured_outputs",
    "audio": "this server writes only text",
    "bad_words": "use logit_bias",
    "chat_template": "a request cannot supply a template; start the server with --chat-template",
    "documents": "put them in a message",
    "function_call": "use tool_choice",
    "functions": "use tools",
    "guided_whitespace_pattern": "set x-guidance in the schema",
    "logits_processors": "a request cannot name code to run",
    "logprob_token_ids": "use logprobs",
    "prompt_embeds": "send text or token ids",
    "repetition_detection": "use repetition_penalty and max_tokens",
    "structural_tag": "use structured_outputs or tool_choice",
    "suffix": "write the model's fill-in-the-middle tokens into the prompt",
    "thinking_token_budget": "use max_tokens",
    "truncation_side": "truncate_prompt_tokens always keeps the end of the prompt",
    "web_search_options": "this server fetches nothing",
}


def _one_complaint(field: str, message: str) -> Any:
    """For a field of several forms, in place of a complaint about each."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValueError:
            raise ValueError(message) from None

    return field_validator(field, mode="wrap")(validate)


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class ModelRequest(Body):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    @model_validator(mode="after")
    def _refuse_what_would_change_the_answer(self) -> Self:
        for name, remedy in UNSUPPORTED_FIELDS.items():
            if (self.model_extra or {}).get(name, "") not in ("", [], {}):
                raise ValueError(f"{name} is not supported: {remedy}")
        return self


class JsonSchema(Body):
    name: str | None = None
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs the field json_schema")
        return self


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")

    json_schema: JsonObject | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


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
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True, max_length=limits.MAX_BIASES)] | None = None
    prompt_logprobs: LogprobCount | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None

    _explain_stop = _one_complaint(
        "stop", f"give up to {limits.MAX_STOPS} strings of up to {limits.MAX_STOP_CHARACTERS} characters"
    )


class GenerationRequest(ModelRequest, SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    request_id: Annotated[str, Field(pattern=r"^[!-~]{1,128}$")] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    user: str | None = None


class CompletionRequest(GenerationRequest):
    prompt: (
        str
        | Items[StrictInt]
        | Annotated[Items[str], Field(max_length=limits.MAX_PROMPTS)]
        | Annotated[Items[Items[StrictInt]], Field(max_length=limits.MAX_PROMPTS)]
    )
    max_tokens: int = 16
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

    role: str
    content: str | Items[TextPart] = ""
    tool_calls: Items[ToolCall] | None = None

    _explain = _one_complaint("content", "give a string or a list of text parts; this server reads only text")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool"):
            raise ValueError("the message needs content")
        return self


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str = ""
    parameters: JsonObject = {}


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Conversation(ModelRequest):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: str | None = None


class ChatRequest(Conversation, GenerationRequest):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    add_special_tokens: bool = False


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
