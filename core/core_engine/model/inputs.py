"""What a step tells the model of each token, in buffers on the device."""

import numpy as np
import torch
from numpy.typing import NDArray

from core_engine.config.setup import ModelSetup
from core_engine.contracts.model.spec import ModelSpec
from core_engine.contracts.step import Step
from core_engine.model.program import Buffer


class Inputs:
    def __init__(self, setup: ModelSetup, device: str) -> None:
        self._rope_switch, self._has_state = setup.model.spec.rope_switch, setup.model.has_state
        self._added = setup.model.spec.added_embeddings if isinstance(setup.model.spec, ModelSpec) else None
        self._has_adapters = bool(setup.adapter_slots)
        rows = 2 + 3 * self._has_state + bool(self._added) + self._has_adapters
        self.whole = torch.zeros(rows, setup.max_tokens, dtype=torch.int32, device=device)
        self.token_ids = Buffer(self.whole[0])
        self.positions = Buffer(self.whole[1])
        """Rows of the rope tables, in which those for long sequences follow those up to the switch."""
        self.state_rows = Buffer(self.whole[2:5].T)
        """As the state operations of `Kernels` take them."""
        if self._added:
            self.token_types = Buffer(self.whole[2 + 3 * self._has_state])
        self.adapter_slots = Buffer(self.whole[-1])

    def values(self, step: Step) -> list[NDArray[np.int32]]:
        """For the first columns of `whole`."""
        values = [step.token_ids, step.positions if step.rope_positions is None else step.rope_positions]
        if step.long_rope is not None and self._rope_switch:
            values[1] = step.positions + step.long_rope.repeat(np.diff(step.query_starts)) * self._rope_switch
        if step.state_slots is not None:
            snapshots = np.zeros_like(step.positions)
            for row, slot in step.snapshots:
                snapshots[row] = slot
            values += [step.state_slots.repeat(np.diff(step.query_starts)), step.positions, snapshots]
        if self._added:
            values.append(np.zeros_like(step.positions) if step.token_types is None else step.token_types)
            if self._added.padding_id is not None:
                values[1] = _counted_from(self._added.padding_id, step)
        if self._has_adapters:
            values.append(adapter_slots(step))
        return values


def _counted_from(padding_id: int, step: Step) -> NDArray[np.int32]:
    """See `AddedEmbeddings`. An encoder's sequences are whole in their step."""
    is_counted = step.token_ids != padding_id
    counts = np.cumsum(np.append(False, is_counted), dtype=np.int32)
    before = counts[step.query_starts[:-1]].repeat(np.diff(step.query_starts))
    positions: NDArray[np.int32] = (counts[1:] - before) * is_counted + padding_id
    return positions


def adapter_slots(step: Step) -> NDArray[np.int32]:
    """Each token's."""
    if step.adapter_slots is None:
        return np.zeros_like(step.positions)
    return step.adapter_slots.repeat(np.diff(step.query_starts))
