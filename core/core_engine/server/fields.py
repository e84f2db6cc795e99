"""What every API's request body has: the model, sampling, and the treatment of fields that it does not know."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from core_engine.server import settings as limits
from core_engine.server.foreign_fields import (
    HARMLESS,
    UNSUPPORTED,
    Unsupported,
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
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


def one_complaint(field: str, message: str) -> Any:
    """For a field of several forms, in place of a complaint about each."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValueError:
            raise ValueError(message) from None

    return field_validator(field, mode="wrap")(validate)


def refuse_near_misses(unknown: Collection[str], known: Collection[str]) -> None:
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

    unsupported: ClassVar[Mapping[str, Unsupported]] = UNSUPPORTED
    harmless: ClassVar[frozenset[str]] = HARMLESS

    model: str | None = None

    @property
    def unknown_fields(self) -> list[str]:
        return [name for name in self.model_extra or () if name not in self.harmless and name not in self.unsupported]

    @model_validator(mode="after")
    def _refuse_what_would_change_the_answer(self) -> Self:
        refuse_unsupported(self.model_extra or {}, self.unsupported)
        refuse_near_misses(self.unknown_fields, type(self).model_fields)
        return self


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
    bad_words: Items[str] | None = None
    allowed_token_ids: Items[int] | None = None
    prompt_logprobs: LogprobCount | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None

    _explain_stop = one_complaint(
        "stop", f"give up to {limits.MAX_STOPS} strings of up to {limits.MAX_STOP_CHARACTERS} characters"
    )

    @field_validator("allowed_token_ids")
    @classmethod
    def _empty_means_absent(cls, ids: list[int] | None) -> list[int] | None:
        return ids or None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases_first(cls, biases: Any) -> Any:
        """pydantic 2.12 cannot stop at a dict's first bad entry, and would describe millions of them."""
        if isinstance(biases, dict) and len(biases) > limits.MAX_BIASES:
            raise ValueError(f"give up to {limits.MAX_BIASES} entries")
        return biases


class QueuedRequest(ModelRequest):
    """One that the engine runs."""

    cache_salt: Annotated[str, Field(max_length=1024)] | None = None
    request_id: Annotated[str, Field(pattern=r"^[!-~]{1,128}$")] | None = None
    user: str | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0

    @property
    def samples(self) -> int:
        """Of each prompt."""
        return 1


class GenerationRequest(QueuedRequest, SamplingFields):
    do_sample: bool | None = None
    repeat_last_n: int = -1
    stream: bool = False

    @property
    def samples(self) -> int:
        return self.best_of or self.n

    @property
    def token_limit(self) -> int | None:
        """For the answer, if the request states one."""
        raise NotImplementedError

    @model_validator(mode="before")
    @classmethod
    def _read_other_names(cls, data: Any) -> Any:
        return under_our_names(data) if isinstance(data, dict) else data
