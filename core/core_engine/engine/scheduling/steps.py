"""Freezes a plan's chunks into the flat arrays of a step."""

from typing import Any

import numpy as np

from core_engine.contracts.step import Step
from core_engine.engine.cache.layout import CacheLayout
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.scheduling.job import Plan


def step_of(plan: Plan, layout: CacheLayout, **more: Any) -> Step:
    """Its tokens and where the caches keep them. `more` are the other fields."""
    token_ids: list[int] = []
    positions: list[int] = []
    for chunk in plan.chunks:
        token_ids += chunk.token_ids
        positions += range(chunk.start, chunk.stop)
    sequences = [chunk.sequence for chunk in plan.chunks]
    return Step(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        query_starts=np.array([*(chunk.first_row for chunk in plan.chunks), len(token_ids)], np.int32),
        sequence_lengths=np.array([chunk.stop for chunk in plan.chunks], np.int32),
        block_tables=_block_tables(sequences) if layout.groups else (),
        block_copies=tuple(plan.copies),
        state_slots=np.array([one.state for one in sequences], np.int32) if layout.has_state else None,
        snapshots=_snapshots(plan) if layout.has_state else (),
        long_rope=np.array([one.is_long for one in sequences], np.int32) if layout.rope_switch else None,
        spans=_spans(plan),
        **more,
    )


def _block_tables(sequences: list[Sequence]) -> tuple[np.ndarray, ...]:
    width = max(len(sequence.tables[0]) for sequence in sequences)
    tables = np.zeros((len(sequences[0].tables), len(sequences), width), np.int32)
    for row, sequence in enumerate(sequences):
        for group, table in enumerate(sequence.tables):
            tables[group, row, : len(table)] = table
    return tuple(tables)


def _snapshots(plan: Plan) -> tuple[tuple[int, int], ...]:
    return tuple(
        (chunk.first_row + length - 1 - chunk.start, slot)
        for chunk in plan.chunks
        for length, slot in chunk.sequence.snapshots.items()
        if chunk.start < length <= chunk.stop
    )


def _spans(plan: Plan) -> tuple[tuple[int, int], ...]:
    return tuple(
        (chunk.first_row + span.start - chunk.start, chunk.first_row + span.stop - chunk.start)
        for chunk in plan.chunks
        for span in chunk.sequence.spans
        if chunk.start <= span.start < chunk.stop
    )
