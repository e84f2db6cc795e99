"""What a step tells the model of each token, in buffers on the device."""

import numpy as np
import torch
from numpy.typing import NDArray

from core_engine.config.setup import ModelSetup
from core_engine.contracts.step import Step
from core_engine.model.program import Buffer


class Inputs:
    def __init__(self, setup: ModelSetup, device: str) -> None:
        self._rope_switch, self._has_state = setup.model.spec.rope_switch, setup.model.has_state
        self.whole = torch.zeros(5 if self._has_state else 2, setup.max_tokens, dtype=torch.int32, device=device)
        self.token_ids = Buffer(self.whole[0])
        self.positions = Buffer(self.whole[1])
        """Rows of the rope tables, in which those for long sequences follow those up to the switch."""
        self.state_rows = Buffer(self.whole[2:].T)
        """As the state operations of `Kernels` take them."""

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
        return values
