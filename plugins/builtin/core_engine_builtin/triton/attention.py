"""Plans a step as tiles of query rows. Decoding sequences get small tiles, and are split to fill the card."""

from dataclasses import dataclass

import numpy as np
import torch
from core_engine.plugin import AttentionBackend, AttentionBatch, AttentionSpec, IntArray
from torch import Tensor
from triton import cdiv, next_power_of_2

from core_engine_builtin.triton import device
from core_engine_builtin.triton.programs.attention import TILE_FIELDS, attend, merge_splits, store_keys_and_values

DECODE_ROWS = 16
"""The fewest rows that tensor cores multiply."""
MAX_SPLITS = 32
MAX_HEAD_DIM = 576


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Tiles of one size that lie side by side in the plan."""

    offset: int
    tiles: int
    rows: int
    splits: int


class TritonAttention(AttentionBackend):
    def __init__(self, *, spec: AttentionSpec) -> None:
        super().__init__(spec=spec)
        self._group = spec.num_heads // spec.num_kv_heads
        self._padded_dim = max(16, next_power_of_2(spec.head_dim))
        tail = max(16, next_power_of_2(spec.head_dim - self._padded_dim // 2))
        self._main, self._tail = (
            (self._padded_dim // 2, tail) if 4 * tail <= self._padded_dim else (self._padded_dim, 0)
        )
        # Tiles shrink as heads grow, to fit the shared memory of the smallest cards. Without tensor cores they need
        # more registers too.
        card = device.card(spec.device)
        row_cost = self._padded_dim * (2 if card.has_tensor_cores_for(getattr(torch, spec.activation_dtype)) else 8)
        self._prefill_rows = min(128, max(16, 32768 // row_cost))
        self._keys_per_step = min(64, max(16, 16384 // row_cost))
        self._stages = 3 if row_cost <= 256 else 2 if row_cost <= 2048 else 1
        self._enough_programs = 4 * card.processors

        most_tiles = cdiv(spec.max_tokens * self._group, DECODE_ROWS) + spec.max_sequences
        most_blocks = spec.max_sequences * cdiv(spec.max_sequence_length, spec.block_size)
        plan_size = spec.max_tokens + most_blocks + most_tiles * TILE_FIELDS.value
        self._plan = torch.zeros(plan_size, dtype=torch.int32, device=spec.device)
        self._last_visible = self._plan.new_zeros(spec.max_tokens) if spec.bidirectional else None
        split_rows = self._enough_programs * DECODE_ROWS
        self._partials = torch.zeros(split_rows, spec.head_dim, dtype=torch.float32, device=spec.device)
        self._log_sums = torch.zeros(split_rows, dtype=torch.float32, device=spec.device)
        self._launches: list[Launch] = []

    @classmethod
    def unsupported(cls, *, spec: AttentionSpec) -> list[str]:
        reasons = device.unsupported(spec.device, spec.activation_dtype)
        widest = MAX_HEAD_DIM
        if spec.head_dim > 512 and (spec.device == "cpu" or torch.cuda.is_available()):
            needed = (100 if spec.activation_dtype == "float32" else 69) * 1024
            widest = MAX_HEAD_DIM if device.card(spec.device).shared_memory >= needed else 512
        if spec.head_dim > widest:
            reasons.append(f"on this card it needs a head size of at most {widest}, not {spec.head_dim}")
        return reasons

    def allocate_cache(self, *, num_blocks: int) -> Tensor:
        spec = self.spec
        shape = (num_blocks, 2, spec.num_kv_heads, spec.block_size, spec.head_dim)
        return torch.empty(shape, dtype=getattr(torch, spec.dtype), device=spec.device)

    def copy_blocks(self, *, cache: Tensor, sources: IntArray, targets: IntArray) -> None:
        pairs = device.staged(np.stack([sources, targets]), self.spec.device)
        source, target = pairs.to(cache.device, non_blocking=True)
        cache[target] = cache[source]

    def plan(self, *, batch: AttentionBatch) -> None:
        """One copy carries the slots, the tiles and the tables. Only the tables' size varies in a recorded step."""
        queries = np.diff(batch.query_starts)
        decodes = self._tiles(batch, np.flatnonzero(queries == 1), DECODE_ROWS)
        # A prompt's last tiles see the most keys, so they start first.
        prefills = self._tiles(batch, np.flatnonzero(queries > 1), self._prefill_rows)[::-1]
        tiles = np.concatenate([decodes, prefills])
        tables = batch.block_tables[:, : cdiv(int(batch.sequence_lengths.max()), self.spec.block_size)]
        tiles[:, 0] = len(batch.slots) + tiles.size + tiles[:, 0] * tables.shape[1]
        plan = np.concatenate([batch.slots, tiles.ravel(), tables.ravel()], dtype=np.int32)
        self._plan[: len(plan)].copy_(device.staged(plan, self.spec.device), non_blocking=True)
        if self._last_visible is not None and batch.last_visible is not None:
            staged = device.staged(batch.last_visible, self.spec.device)
            self._last_visible[: len(staged)].copy_(staged, non_blocking=True)

        launches = (
            Launch(offset=len(batch.slots), tiles=len(decodes), rows=DECODE_ROWS, splits=self._splits(len(decodes))),
            Launch(offset=len(batch.slots) + decodes.size, tiles=len(prefills), rows=self._prefill_rows, splits=1),
        )
        self._launches = [launch for launch in launches if launch.tiles]

    def run(
        self, *, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        spec = self.spec
        heads = {"KV_HEADS": spec.num_kv_heads, "DIM": spec.head_dim, "PADDED_DIM": self._padded_dim}
        store_keys_and_values[(len(key),)](
            *(key, *key.stride()[:2], value, *value.stride()[:2], cache, self._plan),
            **heads,
            PADDED_HEADS=next_power_of_2(spec.num_kv_heads),
            BLOCK_SIZE=spec.block_size,
        )
        for launch in self._launches:
            shared = (out, *out.stride()[:2], self._partials, self._log_sums, self._plan, launch.offset)
            attend[(launch.tiles, spec.num_kv_heads, launch.splits)](
                *(query, *query.stride()[:2], cache, *shared, sinks, self._last_visible),
                KV_HEADS=spec.num_kv_heads,
                DIM=spec.head_dim,
                MAIN=self._main,
                TAIL=self._tail,
                GROUP=self._group,
                ROWS=launch.rows,
                BLOCK_SIZE=spec.block_size,
                SCALE=spec.scale,
                WINDOW=spec.sliding_window,
                SOFT_CAP=spec.soft_cap,
                KEYS=self._keys_per_step,
                SPLIT=launch.splits > 1,
                num_warps=8 if launch.rows * self._padded_dim >= 16384 else 4,
                num_stages=self._stages,
            )
            if launch.splits > 1:
                merge_splits[(launch.tiles, spec.num_kv_heads, min(self._group, launch.rows))](
                    *shared, launch.splits, **heads, GROUP=self._group, ROWS=launch.rows, MAX_SPLITS=MAX_SPLITS
                )

    def _tiles(self, batch: AttentionBatch, sequences: np.ndarray, rows: int) -> np.ndarray:
        """The fields that `programs.attention` describes, with a sequence's number in place of its table's offset."""
        starts, queries = batch.query_starts, np.diff(batch.query_starts)
        counts = -(-queries[sequences] * self._group // rows)
        owners = np.repeat(sequences, counts)
        first_rows = (np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)) * rows
        return np.stack([owners, starts[owners], queries[owners], batch.sequence_lengths[owners], first_rows], axis=1)

    def _splits(self, tiles: int) -> int:
        """It ignores the sequences' lengths, which change between the replays of a recorded step."""
        longest = self.spec.sliding_window or self.spec.max_sequence_length
        wanted = self._enough_programs // max(1, tiles * self.spec.num_kv_heads)
        return max(1, min(wanted, MAX_SPLITS, longest // self._keys_per_step))
