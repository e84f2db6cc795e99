"""How one model is to be run, with every default settled. Selection and the workers derive their specs from it."""

from dataclasses import dataclass

from core_engine.config.model import ModelDescription
from core_engine.contracts.attention import AttentionSpec
from core_engine.contracts.kernels import KernelSpec
from core_engine.contracts.quantization import QuantizationSpec


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    model: ModelDescription
    activation_dtype: str
    block_size: int
    max_sequences: int
    max_tokens: int
    max_model_len: int
    token_budget: int | None = None
    """Fewer than `max_tokens`, where a step has more only to hold one long span."""
    world_size: int = 1
    quantize_head: int | None = None
    byte_cache: str | None = None
    enforce_eager: bool = False
    can_sleep: bool = False
    adapter_slots: int = 0
    max_adapter_rank: int = 0

    def attention_specs(self, device: str) -> list[AttentionSpec]:
        """One for each cache group."""
        return [
            AttentionSpec(
                device=device,
                dtype=self.model.dtype,
                activation_dtype=self.activation_dtype,
                num_heads=group.cache.heads // self.world_size,
                num_kv_heads=max(1, group.cache.kv_heads // self.world_size),
                head_dim=group.cache.head_dim,
                scale=group.cache.scale,
                block_size=self.block_size,
                max_sequences=self.max_sequences,
                max_tokens=self.max_tokens,
                max_sequence_length=self.max_model_len,
                sliding_window=group.cache.window,
                soft_cap=group.cache.soft_cap,
                sinks=group.cache.sinks,
                bidirectional=group.cache.bidirectional,
                byte_cache=self.byte_cache,
            )
            for group in self.model.cache_groups
        ]

    def kernel_spec(self, device: str) -> KernelSpec:
        return KernelSpec(
            device=device,
            dtype=self.model.dtype,
            activation_dtype=self.activation_dtype,
            max_tokens=self.max_tokens,
            packed_weights=self.model.quantization is not None or self.quantize_head is not None,
        )

    def quantization_spec(self) -> QuantizationSpec:
        return QuantizationSpec(settings=self.model.quantization_settings, on_load=self.model.quantize_on_load)
