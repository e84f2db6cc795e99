"""Where guesses at the next tokens come from, as `speculative_config` and `prompt_lookup_tokens` say."""

from dataclasses import dataclass
from typing import Any

from core_engine.config.args import EngineArgs, checked_value
from core_engine.contracts.errors import ConfigError
from core_engine.spelling import nearest

LOOKUP_TOKENS = 8
DRAFT_TOKENS = 4
_MOST_TOKENS = 64

_METHODS = ("ngram", "draft_model", "mtp")
_SETTINGS: dict[str, tuple[type, tuple[str, ...]]] = {
    "method": (str, _METHODS),
    "model": (str, _METHODS),
    "num_speculative_tokens": (int, _METHODS),
    "enable_adaptive_verification": (bool, _METHODS),
    "prompt_lookup_min": (int, ("ngram",)),
    "prompt_lookup_max": (int, ("ngram",)),
    "revision": (str, ("draft_model",)),
    "quantization": (str, ("draft_model",)),
    "max_model_len": (int, ("draft_model", "mtp")),
    "draft_tensor_parallel_size": (int, ("draft_model", "mtp")),
}
"""Each with its type, and the methods that take it."""


@dataclass(frozen=True, kw_only=True)
class DraftArgs:
    model: str | None
    """None for the checkpoint's own layers for multi-token prediction."""
    tokens: int
    revision: str | None
    quantization: str | None
    max_model_len: int | None


@dataclass(frozen=True, kw_only=True)
class Speculation:
    lookup_tokens: int | None
    """None leaves prompt lookup on just where it can change no bit."""
    shortest_match: int = 2
    longest_match: int = 8
    draft: DraftArgs | None = None
    adaptive: bool = True


def read_speculation(args: EngineArgs) -> Speculation:
    if args.speculative_config is None:
        return Speculation(lookup_tokens=args.prompt_lookup_tokens)
    given = {name: _checked(name, value) for name, value in args.speculative_config.items() if value is not None}
    method, model = _method(given), given.get("model")
    for name in given:
        if method not in (methods := _SETTINGS[name][1]):
            raise ConfigError(f"speculative_config has {name!r}, which is only for {' and '.join(methods)}; delete it")
    if method == "draft_model" and not model:
        raise ConfigError('speculative_config needs the draft\'s name or folder as "model"')
    if method != "draft_model" and model not in (None, method, args.model):
        raise ConfigError(f"the speculative method {method} reads no other model; leave {model!r} out")
    if given.get("draft_tensor_parallel_size", size := args.tensor_parallel_size) != size:
        raise ConfigError("a draft is split as the model is; leave draft_tensor_parallel_size out")

    tokens, adaptive = given.get("num_speculative_tokens"), given.get("enable_adaptive_verification", True)
    if method != "ngram":
        draft = DraftArgs(
            model=model if method == "draft_model" else None,
            tokens=tokens or DRAFT_TOKENS,
            **{name: given.get(name) for name in ("revision", "quantization", "max_model_len")},
        )
        if not adaptive and args.prompt_lookup_tokens:
            raise ConfigError("only adaptive verification can choose between a draft and prompt_lookup_tokens")
        return Speculation(lookup_tokens=args.prompt_lookup_tokens if adaptive else 0, draft=draft, adaptive=adaptive)

    tokens = tokens or args.prompt_lookup_tokens or LOOKUP_TOKENS
    if args.prompt_lookup_tokens not in (None, tokens):
        raise ConfigError(f"prompt_lookup_tokens={args.prompt_lookup_tokens} contradicts speculative_config; give one")
    longest = given.get("prompt_lookup_max", max(Speculation.longest_match, given.get("prompt_lookup_min", 1)))
    shortest = given.get("prompt_lookup_min", min(Speculation.shortest_match, longest))
    if shortest > longest:
        raise ConfigError(f"prompt_lookup_min ({shortest}) must not be above prompt_lookup_max ({longest})")
    return Speculation(lookup_tokens=tokens, shortest_match=shortest, longest_match=longest, adaptive=adaptive)


def _checked(name: str, value: Any) -> Any:
    if name not in _SETTINGS:
        meant = nearest(name, list(_SETTINGS))
        remedy = f"did you mean {meant!r}?" if meant else f"it takes {', '.join(_SETTINGS)}"
        raise ConfigError(f"speculative_config has no setting {name!r}; {remedy}")
    kind = _SETTINGS[name][0]
    if name == "num_speculative_tokens" and value == 0:
        raise ConfigError("to guess nothing, leave speculative_config out and set prompt_lookup_tokens=0")
    value = checked_value(f"{name} in speculative_config", value, kind, None, 1 if kind is int else None)
    if name.startswith(("num_", "prompt_lookup_")) and value > _MOST_TOKENS:
        raise ConfigError(f"{name} in speculative_config must be at most {_MOST_TOKENS}, not {value}")
    return value


def _method(given: dict[str, Any]) -> str:
    """vLLM also has a name for each family's multi-token prediction, and takes a method's name for the model."""
    model = given.get("model")
    method: str | None = given.get("method") or (model if model in (None, "ngram", "mtp") else "draft_model")
    if method is None:
        raise ConfigError(f'speculative_config needs a "method": one of {", ".join(_METHODS)}')
    method = "mtp" if method.endswith("_mtp") else "ngram" if method == "ngram_gpu" else method
    if method not in _METHODS:
        raise ConfigError(f"the speculative method {method!r} is not supported; use one of {', '.join(_METHODS)}")
    return method
