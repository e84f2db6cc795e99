"""Cases for attention backends."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from core_engine.contracts.attention import AttentionSpec
from core_engine.contracts.features import CUDA_GRAPH
from core_engine.testing.attention.diagnosis import likely_mistake
from core_engine.testing.attention.layout import Layout
from core_engine.testing.attention.player import Hazards, Player
from core_engine.testing.attention.scenarios import Scenario, scenarios
from core_engine.testing.attention.trial import Output
from core_engine.testing.cases import Case, Failed, skip_for
from core_engine.testing.subject import Device, Subject
from core_engine.testing.tensors import TOLERANCES, difference

HAZARD_CAUSES = (
    ("strided", "the rows of query, key, value or out are taken to be contiguous"),
    ("scattered", "a sequence's blocks are taken to be in order; follow block_tables"),
    ("released", "it reads blocks that were released behind the window"),
    ("poisoned", "it reads unused slots, which may hold NaN; mask the values too, since 0 * NaN is NaN"),
    ("captured", "a replay does not see the new plan, or padding disturbs it; `plan` must update its tensors in place"),
)


def cases(subject: Subject) -> Iterator[Case]:
    for device in subject.devices():
        for scenario in scenarios(subject.implementation.default_block_size()):
            yield Case(f"{scenario.name} [{device.dtype}]", Experiment(subject, device, scenario).check)


@dataclass(frozen=True)
class Experiment:
    subject: Subject
    device: Device
    scenario: Scenario

    def check(self) -> None:
        subject = self.subject
        for spec in self._specs():
            skip_for([f"{feature} is not claimed" for feature in sorted(spec.features - subject.descriptor.features)])
            skip_for(subject.implementation.unsupported(spec=spec))
        if self.scenario.captured_sizes and not (subject.capture_on(self.device) or subject.claims(CUDA_GRAPH)):
            skip_for(["capture is not claimed"])
        if wrong := self._first_wrong(Hazards()):
            raise Failed(self._describe(*wrong), self._diagnose)

    @property
    def _tolerance(self) -> float:
        return self.scenario.slack * TOLERANCES[self.device.dtype]

    def _specs(self) -> list[AttentionSpec]:
        """With the tightest limits that the scenario allows, so that a buffer one too small overflows."""
        scenario, device = self.scenario, self.device
        plain = {"num_heads": 2, "num_kv_heads": 2, "head_dim": 64, "scale": 0.125}
        shape = {**plain, "block_size": self.subject.implementation.default_block_size(), **scenario.spec}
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

    def _first_wrong(self, hazards: Hazards) -> tuple[Output, str] | None:
        recorder = self.device.worker if self.subject.capture_on(self.device) else None
        reference = self.subject.reference("attention")
        for output in Player(self.subject.implementation, self._specs(), self.scenario, hazards, recorder).play():
            if found := difference(output.found, output.expected(reference), self._tolerance):
                return output, found
        return None

    def _describe(self, output: Output, found: str) -> str:
        chunk = output.chunk
        forks = "".join(
            f"'{name}' begins as the first {tokens} tokens of '{parent}'"
            + (", with the last block from copy_blocks\n" if tokens % output.spec.block_size else "\n")
            for name, (parent, tokens) in self.scenario.forks.items()
        )
        return (
            f"new tokens in each step: {list(self.scenario.steps[: output.step])}\n{forks}{output.spec}\n"
            f"in the last step, out[token, head, element] of sequence '{chunk.sequence}' "
            f"(positions {chunk.start} to {chunk.stop - 1}) {found}"
        )

    def _diagnose(self) -> str | None:
        """If it is right without the hazards, one of them is the cause. Otherwise the arithmetic is."""
        hazards = Hazards(**{name: False for name, _ in HAZARD_CAUSES})
        if wrong := self._first_wrong(hazards):
            output, _ = wrong
            expected = output.expected(self.subject.reference("attention"))
            return likely_mistake(output, expected, self._tolerance)
        for name, cause in HAZARD_CAUSES:
            hazards = replace(hazards, **{name: True})
            if self._first_wrong(hazards):
                return cause
        return "the result changes from run to run: look for a race or uninitialized memory"
