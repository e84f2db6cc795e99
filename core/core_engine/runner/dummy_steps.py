"""Steps that touch only the null block, for recording graphs, measuring memory and warming up."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from core_engine.config.setup import ModelSetup
from core_engine.contracts.attention import NULL_BLOCK
from core_engine.contracts.step import Draw, DrawSettings, Scoring, Step

_MANY_LOGPROBS = 20


def null_step(setup: ModelSetup, *, tokens: int, sequences: int, length: int | None = None) -> Step:
    """`tokens` spread over at most `sequences`, which are new or else `length` long."""
    sequences = min(sequences, tokens)
    counts = np.full(sequences, tokens // sequences)
    counts[: tokens % sequences] += 1
    counts = counts.clip(max=setup.max_model_len)
    lengths = counts if length is None else np.full(sequences, length)
    positions = np.concatenate([np.arange(end - count, end) for count, end in zip(counts, lengths, strict=True)])
    tables = np.full((sequences, -(-lengths.max() // setup.block_size)), NULL_BLOCK, dtype=np.int32)
    return Step(
        token_ids=np.zeros(len(positions), dtype=np.int32),
        positions=positions.astype(np.int32),
        query_starts=np.cumsum([0, *counts], dtype=np.int32),
        sequence_lengths=lengths.astype(np.int32),
        block_tables=(tables,) * len(setup.model.cache_groups),
        state_slots=np.full(sequences, NULL_BLOCK, dtype=np.int32) if setup.model.has_state else None,
    )


def largest_steps(setup: ModelSetup) -> list[Step]:
    """Between them they need as much memory as any step: a scored prompt, a long context and a full batch."""
    if setup.model.pooler:
        return [_pooled(null_step(setup, tokens=setup.max_tokens, sequences=n)) for n in (1, setup.max_sequences)]
    prompt = null_step(setup, tokens=setup.max_tokens, sequences=1)
    steps = [replace(prompt, scorings=[Scoring(first_row=0, targets=prompt.token_ids, num_logprobs=_MANY_LOGPROBS)])]
    if len(prompt.token_ids) >= setup.block_size:  # the prompt has filled the null block, so a long context can read it
        steps.append(null_step(setup, tokens=setup.max_tokens, sequences=1, length=setup.max_model_len))

    batch = null_step(setup, tokens=setup.max_tokens, sequences=setup.max_sequences)
    sampled = DrawSettings(
        temperature=1.0, top_k=2, top_p=0.9, min_p=0.1, repetition_penalty=1.1, num_logprobs=_MANY_LOGPROBS
    )
    history = np.arange(min(setup.max_model_len, setup.model.vocab_size), dtype=np.int32)
    anything = np.full(-(-setup.model.vocab_size // 32), -1, dtype=np.int32)
    for settings in (sampled, replace(sampled, num_candidates=2)):
        rows = range(len(batch.token_ids))[: 2 * setup.max_sequences]
        draws = [Draw(row=row, settings=settings, history=history, allowed=anything) for row in rows]
        steps.append(replace(batch, draws=draws))
    return steps


def warm_up_steps(setup: ModelSetup, *, most_scored: int) -> list[Step]:
    """Between them they take every path, so that a backend has compiled all it needs before a request waits for it.

    Kernels choose by the number of rows, with a power of two or a limit in each range that they tell apart.
    """
    sizes = {2**power for power in range(setup.max_tokens.bit_length())} | {setup.max_tokens, setup.max_sequences}
    bare = [null_step(setup, tokens=n, sequences=setup.max_sequences) for n in sorted(sizes) if n <= setup.max_tokens]
    if setup.model.pooler:
        return list(map(_pooled, bare))
    steps = [
        replace(step, scorings=[Scoring(first_row=0, targets=step.token_ids[:most_scored], num_logprobs=1)])
        for step in bare
    ]

    prompt = null_step(setup, tokens=min(2, setup.max_tokens), sequences=1)
    kinds = [DrawSettings(temperature=heat, logit_bias=bias) for heat in (0.0, 1.0) for bias in ({}, {0: 1.0})]
    kinds.append(DrawSettings(num_candidates=2))
    return steps + [replace(prompt, draws=[Draw(row=0, settings=settings)]) for settings in kinds]


def _pooled(step: Step) -> Step:
    return replace(step, poolings=[range(*ends) for ends in pairwise(step.query_starts.tolist())])
