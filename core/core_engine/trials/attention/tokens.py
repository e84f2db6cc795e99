"""One scenario's data, and what `reference` makes of it when nothing is paged, shared or chunked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from core_engine.contracts.attention import AttentionBackend, AttentionSpec
from core_engine.trials.attention.layout import Chunk, Layout, make_batch
from core_engine.trials.tensors import normal, torch_dtype


@dataclass(frozen=True)
class Tokens:
    """Queries, keys and values by position, in float32 and already rounded to the cache's dtype."""

    query: Tensor
    key: Tensor
    value: Tensor


@dataclass(frozen=True, kw_only=True)
class Output:
    """What a backend gave for one chunk in one layer."""

    step: int
    spec: AttentionSpec
    chunk: Chunk
    tokens: Tokens
    """Of the whole sequence."""
    sinks: Tensor | None
    found: Tensor

    def of_whole_sequence(self, reference: type[AttentionBackend]) -> Tensor:
        """What `reference` gives for every position."""
        query, key, value = self.tokens.query, self.tokens.key, self.tokens.value
        length, out = len(query), torch.empty_like(query)
        exact = replace(self.spec, device="cpu", dtype="float32", activation_dtype="float32")
        backend = reference(spec=replace(exact, block_size=length, max_tokens=length))
        backend.plan(batch=make_batch([replace(self.chunk, start=0, stop=length)], [[1]], backend.spec))
        cache, sinks = backend.allocate_cache(num_blocks=2), {} if self.sinks is None else {"sinks": self.sinks}
        backend.run(query=query, key=key, value=value, cache=cache, out=out, **sinks)
        return out


def draw_tokens(
    layout: Layout, spec: AttentionSpec, query_size: float, generator: torch.Generator
) -> dict[str, Tokens]:
    heads, drawn = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], {}
    for name, length in layout.lengths.items():
        merged = normal(generator, length, sum(heads), spec.head_dim)
        merged[:, : spec.num_heads] *= query_size
        drawn[name] = merged.to(torch_dtype(spec.dtype)).float()
    for name, (parent, inherited) in layout.forks.items():
        drawn[name][:inherited] = drawn[parent][:inherited]
    return {name: Tokens(*merged.split(heads, dim=1)) for name, merged in drawn.items()}


def draw_sinks(spec: AttentionSpec, generator: torch.Generator) -> Tensor | None:
    """About as heavy as all the keys of the longest sequence, so that they show there too."""
    if not spec.sinks:
        return None
    return math.log(spec.sliding_window or spec.max_sequence_length) + normal(generator, spec.num_heads)


def gather(tokens: dict[str, Tokens], chunks: Sequence[Chunk]) -> Tokens:
    """A step's rows."""
    parts = [(tokens[chunk.sequence], slice(chunk.start, chunk.stop)) for chunk in chunks]
    return Tokens(
        torch.cat([whole.query[rows] for whole, rows in parts]),
        torch.cat([whole.key[rows] for whole, rows in parts]),
        torch.cat([whole.value[rows] for whole, rows in parts]),
    )
