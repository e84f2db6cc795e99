"""One scenario, played and compared."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from core_engine.contracts.attention import AttentionBackend, AttentionSpec
from core_engine.trials.attention.layout import Layout
from core_engine.trials.attention.player import Hazards, Player
from core_engine.trials.attention.scenario import Scenario
from core_engine.trials.attention.tokens import Output
from core_engine.trials.device import Device
from core_engine.trials.tensors import NO_MARGIN, TOLERANCES, Margin


class Wrong(NamedTuple):
    output: Output
    expected: Tensor
    difference: str

    def __str__(self) -> str:
        chunk = self.output.chunk
        return (
            f"out[token, head, element] of sequence '{chunk.sequence}' "
            f"(positions {chunk.start} to {chunk.stop - 1}) {self.difference}"
        )


@dataclass(frozen=True, kw_only=True)
class AttentionTrial:
    implementation: type[AttentionBackend]
    reference: type[AttentionBackend]
    device: Device
    scenario: Scenario
    recorded: bool
    """Whether the worker records the captured steps. Otherwise that is imitated."""
    margin: Margin = NO_MARGIN

    @property
    def tolerance(self) -> float:
        return max(self.scenario.least_tolerance, self.scenario.slack * TOLERANCES[self.device.dtype])

    def specs(self) -> list[AttentionSpec]:
        """With the tightest limits that the scenario allows, so that a buffer one too small overflows."""
        scenario, device = self.scenario, self.device
        plain = {"num_heads": 2, "num_kv_heads": 2, "head_dim": 64, "scale": 0.125}
        shape = {**plain, "block_size": self.implementation.default_block_size(), **scenario.spec}
        block = shape["block_size"]
        spec = AttentionSpec(
            device=device.name,
            dtype=device.dtype,
            activation_dtype=device.activation_dtype,
            max_sequences=max([*map(len, scenario.steps), *scenario.captured_sizes]),
            max_tokens=max(block, *(sum(step.values()) for step in scenario.steps), *scenario.captured_sizes),
            max_sequence_length=max(block, *Layout(scenario, block).lengths.values()),
            **shape,
        )
        return [replace(spec, sliding_window=window) for window in scenario.windows]

    def first_wrong(self, hazards: Hazards) -> Wrong | None:
        recorder = self.device.worker if self.recorded else None
        wholes: dict[int, Tensor] = {}
        for output in Player(self.implementation, self.specs(), self.scenario, hazards, recorder).play():
            if (sequence := id(output.tokens)) not in wholes:
                wholes[sequence] = output.of_whole_sequence(self.reference)
            expected = wholes[sequence][output.chunk.start : output.chunk.stop]
            if difference := self.margin.difference(output.found, expected, self.tolerance):
                return Wrong(output, expected, difference)
        return None
