"""Turns a scenario into steps over numbered blocks, as the engine's block pool would."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from core_engine.contracts.attention import NULL_BLOCK, AttentionBatch, AttentionSpec
from core_engine.trials.attention.scenario import Scenario


@dataclass(frozen=True)
class Chunk:
    """The positions that one sequence computes in one step."""

    sequence: str
    start: int
    stop: int
    spans: Sequence[range] = ()
    """Of the whole sequence."""

    def last_visible(self) -> list[int]:
        ends = {position: span[-1] for span in self.spans for position in span}
        return [ends.get(position, position) for position in range(self.start, self.stop)]


class Layout:
    """Blocks are numbered from 0 here. A cache group brings its own ids for them."""

    def __init__(self, scenario: Scenario, block_size: int) -> None:
        self.block_size, self.forks, self._spans = block_size, scenario.forks, scenario.spans
        self.lengths: dict[str, int] = {}
        self.steps = [[self._extend(*entry) for entry in step.items()] for step in scenario.steps]
        self._tables: dict[str, list[int]] = {}
        fresh = count()
        for name in sorted(self.lengths, key=lambda name: name in self.forks):
            parent, inherited = self.forks.get(name, (name, 0))
            shared = self._tables.get(parent, [])[: inherited // block_size]
            own = range(len(shared), self._blocks_for(self.lengths[name]))
            self._tables[name] = shared + [next(fresh) for _ in own]
        self.num_blocks = next(fresh)

    def copies(self, step: Sequence[Chunk], ids: Sequence[int]) -> list[tuple[int, int]]:
        """The partial blocks of the forks that begin in this step."""
        pairs = []
        for chunk in step:
            parent, inherited = self.forks.get(chunk.sequence, (chunk.sequence, 0))
            index, partial = divmod(inherited, self.block_size)
            if partial and chunk.start == inherited:
                pairs.append((ids[self._tables[parent][index]], ids[self._tables[chunk.sequence][index]]))
        return pairs

    def table(self, chunk: Chunk, ids: Sequence[int], window: int | None) -> list[int]:
        """With the null block wherever the chunk's first query no longer looks."""
        released = max(0, chunk.start - window + 1) // self.block_size if window else 0
        held = self._tables[chunk.sequence][released : self._blocks_for(chunk.stop)]
        return [NULL_BLOCK] * released + [ids[block] for block in held]

    def _extend(self, name: str, tokens: int) -> Chunk:
        start = self.lengths.get(name, self.forks.get(name, (name, 0))[1])
        self.lengths[name] = start + tokens
        return Chunk(name, start, start + tokens, self._spans.get(name, ()))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


def make_batch(
    chunks: Sequence[Chunk], tables: Sequence[Sequence[int]], spec: AttentionSpec, *, captured: bool = False
) -> AttentionBatch:
    width, block_size = max(map(len, tables)), spec.block_size
    slots = [
        table[position // block_size] * block_size + position % block_size
        for chunk, table in zip(chunks, tables, strict=True)
        for position in range(chunk.start, chunk.stop)
    ]
    last_visible = [position for chunk in chunks for position in chunk.last_visible()]
    return AttentionBatch(
        query_starts=np.cumsum([0, *(chunk.stop - chunk.start for chunk in chunks)], dtype=np.int32),
        sequence_lengths=np.array([chunk.stop for chunk in chunks], np.int32),
        block_tables=np.array([[*table, *[NULL_BLOCK] * (width - len(table))] for table in tables], np.int32),
        slots=np.array(slots, np.int32),
        captured=captured,
        last_visible=np.array(last_visible, np.int32) if spec.bidirectional else None,
    )
