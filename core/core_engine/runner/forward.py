"""Runs a step's tokens through the model: replayed from a recording where the worker makes them, else eagerly."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from core_engine.config.setup import ModelSetup
from core_engine.contracts.attention import NULL_BLOCK
from core_engine.contracts.step import Step
from core_engine.contracts.worker import Worker
from core_engine.model.adapters import AdapterSites
from core_engine.model.caches import Caches
from core_engine.model.decoder import Decoder
from core_engine.model.inputs import Inputs
from core_engine.model.parts.images import StepImages
from core_engine.runner.dummy_steps import null_step
from core_engine.runner.finite import FiniteCheck
from core_engine.runner.transfers import Transfers

_ROWS_WORTH_SKIPPING = 16
RECORDINGS_KEPT = 128
"""Of those that are made at their first use. The least recently used goes."""


class Model(Protocol):
    hidden: Tensor
    attended: Tensor
    """After `begin`, a row is finite only if its token's state and all that it read from the cache are."""
    recordable: bool
    adapters: AdapterSites | None

    def forward(self, count: int) -> None:
        """Leave the last state of each of the inputs' first `count` tokens in the first rows of `hidden`."""

    def begin(self, count: int) -> None:
        """As much of `forward` as fills the cache."""

    def conclude(self, rows: Tensor) -> None:
        """The rest of it, for these rows alone."""

    def logits(self, hidden: Tensor, out: Tensor, adapter_slots: Tensor | None = None) -> None:
        """From rows of `hidden` into [rows, vocabulary]."""


class Forward:
    def __init__(self, model: Model, caches: Caches, inputs: Inputs, worker: Worker, setup: ModelSetup) -> None:
        self._model, self._caches, self._worker, self._setup = model, caches, worker, setup
        self._transfers = Transfers(worker.device())
        self._inputs = inputs
        self._host_inputs = inputs.whole.numpy() if self._transfers.on_host else None
        self._replays: dict[tuple[int, bool], Callable[[], None]] = {}

        plan = worker.capture_plan() if model.recordable and not setup.enforce_eager else None
        self._decode_only = plan is not None and plan.decode_only
        self._at_start_up = plan is not None and plan.at_start_up
        largest = min(setup.max_tokens, setup.max_sequences) if self._decode_only else setup.max_tokens
        self._sizes = sorted({min(size, largest) for size in plan.sizes}) if plan else []

    def run(self, step: Step, drawn: Sequence[Sequence[int] | Tensor], check: FiniteCheck | None = None) -> None:
        """`drawn` holds the tokens that the step before chose, in pieces, on the device."""
        count, size = len(step.token_ids), self._recorded_size(step)
        is_whole = self._setup.model.keeps_hidden_states or (size is not None and self._at_start_up)
        rows = None if is_whole else _few_rows_read(step)
        run = self._model.forward if rows is None else self._model.begin
        if size is not None and size > len(step.token_ids):
            step = _padded(step, size)
        self._stage(step, drawn)
        self._caches.plan(step, captured=size is not None)
        if size is None:
            run(count)
        else:
            self._replay((size, rows is None), partial(run, size))()
        if check and count > len({draw.row for draw in step.draws}):  # a row that is drawn from shows in its logits
            check.states(self._model.attended[:count])
        if rows:
            self._model.conclude(self._transfers.upload(np.array(rows)))

    def run_with_images(
        self, step: Step, drawn: Sequence[Sequence[int] | Tensor], check: FiniteCheck, images: StepImages
    ) -> None:
        """Never recorded, as the images' rows differ from step to step."""
        assert isinstance(self._model, Decoder)  # no other model has vision
        self._stage(step, drawn)
        self._caches.plan(step, captured=False)
        self._model.forward_with_images(len(step.token_ids), images)
        check.states(self._model.attended[: len(step.token_ids)])

    def record_start_up_sizes(self) -> None:
        """Largest first, so that the others fit in the memory that it took."""
        for size in reversed(self._sizes if self._at_start_up else []):
            self.run(null_step(self._setup, tokens=size, sequences=self._setup.max_sequences), ())
        self._transfers.fence()()  # steps may come from another thread, whose stream would not wait for these

    def forget_recordings(self) -> None:
        """They hold the addresses of the caches."""
        self._replays.clear()

    def _replay(self, key: tuple[int, bool], run: Callable[[], None]) -> Callable[[], None]:
        self._replays[key] = self._replays.pop(key) if key in self._replays else self._worker.capture(run=run)
        if len(self._replays) > RECORDINGS_KEPT and not self._at_start_up:
            del self._replays[next(iter(self._replays))]
        return self._replays[key]

    def _recorded_size(self, step: Step) -> int | None:
        tokens, sequences = len(step.token_ids), len(step.sequence_lengths)
        index = bisect_left(self._sizes, tokens)
        if index == len(self._sizes) or (self._decode_only and tokens != sequences):
            return None
        size = self._sizes[index]
        return size if sequences + size - tokens <= self._setup.max_sequences else None

    def _stage(self, step: Step, drawn: Sequence[Sequence[int] | Tensor]) -> None:
        token_ids, count = step.token_ids, len(step.token_ids)
        carried = (token_ids < 0).nonzero()[0]
        if self._host_inputs is not None:
            for row, values in enumerate(self._inputs.values(step)):
                self._host_inputs[row, :count] = values
            if len(carried):
                self._host_inputs[0, carried] = np.concatenate(drawn)[-1 - token_ids[carried]]
            return
        self._inputs.whole[:, :count] = self._transfers.upload(np.stack(self._inputs.values(step)))
        if len(carried):
            rows, draws = self._transfers.upload(np.stack([carried, -1 - token_ids[carried]]))
            self._inputs.whole[0, rows] = torch.cat([torch.as_tensor(piece) for piece in drawn])[draws].int()


def _padded(step: Step, size: int) -> Step:
    """The step's tokens, then sequences of one token that live in the null block, up to `size` tokens."""
    count = len(step.token_ids)
    zeros = np.zeros(size - count, dtype=np.int32)
    return Step(
        token_ids=np.concatenate([step.token_ids, zeros]),
        positions=np.concatenate([step.positions, zeros]),
        rope_positions=None if step.rope_positions is None else np.concatenate([step.rope_positions, zeros]),
        query_starts=np.concatenate([step.query_starts, np.arange(count + 1, size + 1, dtype=np.int32)]),
        sequence_lengths=np.concatenate([step.sequence_lengths, zeros + 1]),
        block_tables=tuple(
            np.concatenate([tables, np.full((size - count, tables.shape[1]), NULL_BLOCK, dtype=np.int32)])
            for tables in step.block_tables
        ),
        state_slots=None if step.state_slots is None else np.concatenate([step.state_slots, zeros]),
        snapshots=step.snapshots,
        adapter_slots=None if step.adapter_slots is None else np.concatenate([step.adapter_slots, zeros]),
        spans=step.spans,
        token_types=None if step.token_types is None else np.concatenate([step.token_types, zeros]),
        long_rope=None if step.long_rope is None else np.concatenate([step.long_rope, zeros]),
    )


def _few_rows_read(step: Step) -> list[int] | None:
    """The rows whose last state is read, where many are not: most of a prompt needs only its keys and values."""
    if step.scorings or len(step.token_ids) - len(step.draws) < _ROWS_WORTH_SKIPPING:
        return None
    if any(len(rows) > 1 for rows in step.poolings):
        return None
    return sorted({draw.row for draw in step.draws}.union(*step.poolings))
