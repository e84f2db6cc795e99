"""The parameters of `LLM.beam_search`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from core_engine.config.sampling import MAX_SAMPLES, SamplingParams, StructuredOutputs
from core_engine.contracts.errors import RequestError


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    _: KW_ONLY
    skip_special_tokens: bool = True
    allowed_token_ids: Sequence[int] | None = None
    structured_outputs: StructuredOutputs | Mapping[str, Any] | None = None


def as_sampling_params(params: BeamSearchParams) -> SamplingParams:
    if not isinstance(params, BeamSearchParams):
        raise RequestError(f"beam_search takes a BeamSearchParams, not {type(params).__name__}")
    shared = dict(vars(params))
    if (width := shared.pop("beam_width")) not in range(1, MAX_SAMPLES + 1):
        raise RequestError(f"beam_width must be a whole number from 1 to {MAX_SAMPLES}, not {width!r:.60}")
    return SamplingParams(n=width, use_beam_search=True, logprobs=0, **shared)
