"""What a request may ask for, and the checks it passes when it is submitted."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, TypeVar

from core_engine.config.aliases import current_names
from core_engine.contracts.errors import RequestError

MAX_SAMPLES = 1024
MAX_LOGPROBS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
NO_SEED = -1
_FLAGS = ("ignore_eos", "use_beam_search", "skip_special_tokens", "include_stop_str_in_output", "detokenize")

T = TypeVar("T")


def _with_aliases(cls: type[T]) -> type[T]:
    generated: Callable[..., None] = cls.__init__
    known = list(cls.__annotations__)

    @functools.wraps(generated)
    def init(self: T, /, **given: Any) -> None:
        generated(self, **current_names(cls.__name__, given, known, RequestError))

    cls.__init__ = init  # type: ignore[method-assign, assignment]
    return cls


@_with_aliases
@dataclass(frozen=True, kw_only=True)
class StructuredOutputs:
    """The form that the output must take. Give exactly one."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema."""
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark's syntax or GBNF."""


@_with_aliases
@dataclass(kw_only=True)
class SamplingParams:
    """How to continue a prompt. It may be changed after construction, so it is checked on submission."""

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    logits_processors: Sequence[Callable[..., Any]] | None = None
    """Each takes the output's token ids and a row of logits, or the prompt's ids before those, and returns logits."""
    extra_args: Mapping[str, Any] | None = None
    """For the engine's `LogitsProcessor` classes."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    detokenize: bool = True
    structured_outputs: StructuredOutputs | Mapping[str, Any] | None = None
    thinking_token_budget: int | None = None
    """In a chat, reasoning is closed after this many tokens."""


def checked(params: SamplingParams, vocab_size: int) -> SamplingParams:
    """A private copy with every value in range and of its plain type."""
    if not isinstance(params, SamplingParams):
        raise RequestError(f"sampling parameters must be a SamplingParams, not {type(params).__name__}")
    defaults = {field.name: field.default for field in fields(params)}
    current_names("SamplingParams", vars(params), defaults, RequestError)
    result = copy(params)
    for name, default in defaults.items():
        if getattr(result, name) is None and name != "max_tokens":
            setattr(result, name, default)
    _check_numbers(result, vocab_size)
    _check_collections(result, vocab_size)
    _check_bans(result, vocab_size)
    _check_combinations(result)
    return result


def _number(name: str, value: Any, low: float, high: float, *, whole: bool = False) -> Any:
    in_range = isinstance(value, Real) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]
    if not in_range or abs(value) >= 1e30 or (whole and value != int(value)):
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be a {'whole' if whole else 'finite'} number {limits}, not {value!r:.60}")
    return int(value) if whole else float(value)


def _check_numbers(params: SamplingParams, vocab_size: int) -> None:
    whole = {
        "n": (1, MAX_SAMPLES),
        "best_of": (1, MAX_SAMPLES),
        "top_k": (-1, math.inf),
        "seed": (-(2**63), 2**63 - 1),
        "max_tokens": (1 if params.prompt_logprobs is None else 0, math.inf),
        "min_tokens": (0, math.inf),
        "logprobs": (0, min(MAX_LOGPROBS, vocab_size)),
        "prompt_logprobs": (0, min(MAX_LOGPROBS, vocab_size)),
        "truncate_prompt_tokens": (-1, math.inf),
        "thinking_token_budget": (-1, math.inf),
    }
    real = {
        "temperature": (0, math.inf),
        "top_p": (0, 1),
        "min_p": (0, 1),
        "presence_penalty": (-2, 2),
        "frequency_penalty": (-2, 2),
        "repetition_penalty": (0.001, 1000),
        "length_penalty": (-20, 20),
    }
    for name, (low, high) in (whole | real).items():
        if (value := getattr(params, name)) is not None:
            setattr(params, name, _number(name, value, low, high, whole=name in whole))
    if params.truncate_prompt_tokens == 0:
        raise RequestError("truncate_prompt_tokens must not be 0, which would leave no token")
    if params.top_p == 0:  # the likeliest token is always kept
        params.temperature, params.top_p = 0.0, 1.0
    params.seed = None if params.seed == NO_SEED else params.seed
    params.thinking_token_budget = None if params.thinking_token_budget == -1 else params.thinking_token_budget
    params.top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    for name in _FLAGS:
        if getattr(params, name) not in (True, False):
            raise RequestError(f"{name} must be True or False, not {getattr(params, name)!r}")
    if params.early_stopping not in (True, False, "never"):
        raise RequestError(f'early_stopping must be True, False or "never", not {params.early_stopping!r}')


def token_ids(name: str, values: Any, vocab_size: int) -> list[int]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Collection) or isinstance(values, str | bytes):
        raise RequestError(f"{name} must be a list of token ids, not {type(values).__name__}")
    return [
        id
        if type(id) is int and 0 <= id < vocab_size
        else _number(f"an id in {name}", id, 0, vocab_size - 1, whole=True)
        for id in values
    ]


def _check_collections(params: SamplingParams, vocab_size: int) -> None:
    stops = [params.stop] if params.stop and isinstance(params.stop, str) else params.stop or []
    if not isinstance(stops, Collection) or not all(isinstance(stop, str) and stop for stop in stops):
        raise RequestError(f"stop must be a string or a list of strings, none of them empty, not {params.stop!r:.60}")
    params.stop = list(stops)
    if params.stop_token_ids is not None:
        params.stop_token_ids = token_ids("stop_token_ids", params.stop_token_ids, vocab_size)

    functions = params.logits_processors or []
    if not isinstance(functions, Sequence) or not all(callable(one) and not isinstance(one, type) for one in functions):
        raise RequestError("logits_processors must be a list of functions; a class or a name goes to LLM")
    params.logits_processors = list(functions) or None
    if not isinstance(params.extra_args or {}, Mapping):
        raise RequestError(f"extra_args must be a dict, not {type(params.extra_args).__name__}")
    params.extra_args = params.extra_args and dict(params.extra_args)

    bias: Mapping[Any, float] = params.logit_bias or {}
    if not isinstance(bias, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not be a {type(bias).__name__}")
    # JSON has only strings for keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in bias]
    values = [_number("a logit_bias value", value, -1e9, 1e9) for value in bias.values()]
    params.logit_bias = dict(zip(token_ids("logit_bias", keys, vocab_size), values, strict=True))

    if params.structured_outputs is not None:
        params.structured_outputs = one_structure(params.structured_outputs)


def _check_bans(params: SamplingParams, vocab_size: int) -> None:
    words = [] if params.bad_words is None else params.bad_words
    if isinstance(words, str) or not isinstance(words, Collection) or len(words) > MAX_BAD_WORDS:
        raise RequestError(f"bad_words must be a list of up to {MAX_BAD_WORDS} strings")
    if not all(isinstance(word, str) and word.strip() and len(word) <= MAX_BAD_WORD_CHARACTERS for word in words):
        raise RequestError(f"each of bad_words must be up to {MAX_BAD_WORD_CHARACTERS} characters, not blank")
    params.bad_words = list(words) or None
    if params.allowed_token_ids is not None:
        params.allowed_token_ids = token_ids("allowed_token_ids", params.allowed_token_ids, vocab_size)
        if not params.allowed_token_ids:
            raise RequestError("allowed_token_ids is empty, which allows nothing; give None to allow every token")
        if params.structured_outputs is not None:
            raise RequestError("allowed_token_ids cannot be combined with a structured output; give one")


def one_structure(value: Any) -> StructuredOutputs:
    forms = [field.name for field in fields(StructuredOutputs)]
    given = vars(value) if isinstance(value, StructuredOutputs) else value
    if isinstance(given, Mapping):
        given = {form: setting for form, setting in given.items() if setting is not None and setting is not False}
        if len(given) == 1 and given.keys() <= set(forms):
            return StructuredOutputs(**given)
    raise RequestError(f"structured_outputs must give exactly one of {', '.join(forms)}")


def _check_combinations(params: SamplingParams) -> None:
    if params.best_of is not None and params.best_of < params.n:
        raise RequestError(f"best_of ({params.best_of}) must be at least n ({params.n})")
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise RequestError(f"min_tokens ({params.min_tokens}) must be at most max_tokens ({params.max_tokens})")
    if params.stop and not params.detokenize:
        raise RequestError("stop strings need the text; set detokenize=True or use stop_token_ids")
    if params.structured_outputs is not None and (params.ignore_eos or params.min_tokens):
        raise RequestError("a structured output ends when it is complete; leave out ignore_eos and min_tokens")
    if params.use_beam_search:
        if params.temperature not in (0, 1) or params.top_p != 1 or params.top_k or params.min_p:
            raise RequestError("beam search does not sample; set temperature to 0 and leave out top_p, top_k and min_p")
    elif params.length_penalty != 1 or params.early_stopping:
        raise RequestError("length_penalty and early_stopping need use_beam_search=True")
