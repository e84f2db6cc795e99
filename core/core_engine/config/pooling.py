"""What a caller may ask of an embedding or a score."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from core_engine.config.pooler import Pooler
from core_engine.contracts.errors import RequestError


@dataclass(kw_only=True)
class PoolingParams:
    """None leaves a setting to the checkpoint."""

    dimensions: int | None = None
    """Keep the first so many of an embedding's numbers, before it is normalized."""
    normalize: bool | None = None
    use_activation: bool | None = None
    """False gives a classifier's logits, and an embedding that is not normalized."""
    truncate_prompt_tokens: int | None = None
    """Cut an input that has more tokens than this, or with -1 than `max_model_len`."""
    prompt_name: str | None = None
    """Which of the checkpoint's prompts goes before the text, such as "query"."""


def settled(params: PoolingParams | None, pooler: Pooler, max_model_len: int) -> PoolingParams:
    """A checked copy, with the checkpoint's defaults."""
    params = PoolingParams() if params is None else params
    if not isinstance(params, PoolingParams):
        raise RequestError(f"pooling_params must be a PoolingParams, not {type(params).__name__}")
    for name in ("normalize", "use_activation"):
        if getattr(params, name) not in (None, True, False):
            raise RequestError(f"{name} must be True or False, not {getattr(params, name)!r:.60}")
    if pooler.task != "embed" and (params.dimensions is not None or params.normalize):
        raise RequestError("dimensions and normalize are for embeddings, and this model classifies; leave them out")
    if params.dimensions is not None and not _is_within(params.dimensions, pooler.width):
        raise RequestError(f"dimensions must be a whole number from 1 to {pooler.width}, not {params.dimensions!r:.60}")
    keep = max_model_len if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
    if keep is not None and not _is_within(keep, max_model_len):
        raise RequestError(
            f"truncate_prompt_tokens must be -1, or from 1 to max_model_len of {max_model_len}, not {keep!r:.60}"
        )
    prompt, names = params.prompt_name, list(pooler.text.prompts)
    if prompt is not None and prompt not in names:
        remedy = f"it has {', '.join(names)}" if names else "it states none, so put any prefix into the text itself"
        raise RequestError(f"this model has no prompt named {prompt!r:.60}; {remedy}")
    normalize = next(one for one in (params.normalize, params.use_activation, pooler.normalize) if one is not None)
    return replace(
        params,
        dimensions=params.dimensions or pooler.dimensions,
        normalize=pooler.task == "embed" and bool(normalize),
        truncate_prompt_tokens=keep,
        prompt_name=pooler.text.default_prompt if prompt is None else prompt,
    )


def truncating(params: Any, keep: int | None) -> Any:
    """`params`, with a call's own `truncate_prompt_tokens` if it has one."""
    if keep is None:
        return params
    if isinstance(params, list | tuple):
        return [truncating(own, keep) for own in params]
    params = params or PoolingParams()
    return replace(params, truncate_prompt_tokens=keep) if isinstance(params, PoolingParams) else params


def _is_within(value: object, most: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) <= most
