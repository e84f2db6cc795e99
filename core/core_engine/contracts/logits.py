"""Logits processors, with vLLM's names and signatures."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from core_engine.contracts.step import IntArray


@dataclass(frozen=True, kw_only=True)
class LogitsProcRequestState:
    """By slot, in int32, and only to be read. Each tensor also answers to `.gpu` and `.np`, as vLLM's buffers do."""

    device: torch.device
    """Always the host."""
    max_num_reqs: int
    vocab_size: int
    all_token_ids: Tensor
    """[slots, max_model_len]: the prompt and the output, up to `total_len`."""
    prompt_len: Tensor
    prompt_len_np: IntArray
    prefill_len: Tensor
    """How many tokens the sequence had when it took its slot."""
    prefill_len_np: IntArray
    total_len: Tensor


@dataclass(frozen=True, kw_only=True)
class LogitsContext:
    """Each has an entry for each row of the logits."""

    expanded_idx_mapping: Tensor
    """Its slot, as the next two are."""
    idx_mapping: Tensor
    idx_mapping_np: IntArray
    expanded_local_pos: Tensor
    """Zero, since no token is guessed for a request that is processed."""
    input_ids: Tensor
    """Its last token."""
    pos: Tensor
    """That token's position."""
    seq_lens_upper_bound_np: IntArray


class LogitsProcessor(ABC):
    """One instance serves a replica. It runs after bias, penalties and masks, and before temperature."""

    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:  # noqa: B027
        pass

    @classmethod  # noqa: B027
    def validate_params(cls, sampling_params: Any) -> None:
        """Raise ValueError to refuse a request, for its `extra_args` say."""

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """Set up all of a slot, which another sequence may have had. False leaves this one's logits alone."""
        return True

    def apply_staged_writes(self) -> None:  # noqa: B027
        """Called after `add_request`."""

    @abstractmethod
    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        """Change float32 [rows, vocabulary] in place, or return new ones."""
