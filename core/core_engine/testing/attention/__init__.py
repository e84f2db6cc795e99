"""Cases for attention backends."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from core_engine.contracts.features import CUDA_GRAPH
from core_engine.testing.attention.diagnosis import likely_mistake
from core_engine.testing.attention.scenarios import scenarios
from core_engine.testing.cases import Case, skip_for
from core_engine.testing.subject import Subject
from core_engine.trials.attention.player import Hazards
from core_engine.trials.attention.scenario import Scenario
from core_engine.trials.attention.trial import AttentionTrial, Wrong
from core_engine.trials.device import Device
from core_engine.trials.failures import Failed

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
            yield Case(f"{scenario.name} [{device.dtype}]", partial(_check, subject, device, scenario))


def _check(subject: Subject, device: Device, scenario: Scenario) -> None:
    trial = AttentionTrial(
        implementation=subject.implementation,
        reference=subject.reference("attention"),
        device=device,
        scenario=scenario,
        recorded=subject.capture_on(device) is not None,
    )
    for spec in trial.specs():
        skip_for([f"{feature} is not claimed" for feature in sorted(spec.features - subject.descriptor.features)])
        skip_for(subject.implementation.unsupported(spec=spec))
    if scenario.captured_sizes and not (trial.recorded or subject.claims(CUDA_GRAPH)):
        skip_for(["capture is not claimed"])
    if wrong := trial.first_wrong(Hazards()):
        raise Failed(_describe(scenario, wrong), partial(_diagnose, trial))


def _describe(scenario: Scenario, wrong: Wrong) -> str:
    output = wrong.output
    forks = "".join(
        f"'{name}' begins as the first {tokens} tokens of '{parent}'"
        + (", with the last block from copy_blocks\n" if tokens % output.spec.block_size else "\n")
        for name, (parent, tokens) in scenario.forks.items()
    )
    steps = list(scenario.steps[: output.step])
    return f"new tokens in each step: {steps}\n{forks}{output.spec}\nin the last step, {wrong}"


def _diagnose(trial: AttentionTrial) -> str | None:
    """If it is right without the hazards, one of them is the cause. Otherwise the arithmetic is."""
    hazards = Hazards(**{name: False for name, _ in HAZARD_CAUSES})
    if wrong := trial.first_wrong(hazards):
        return likely_mistake(wrong.output, wrong.expected, trial.tolerance)
    for name, cause in HAZARD_CAUSES:
        hazards = replace(hazards, **{name: True})
        if trial.first_wrong(hazards):
            return cause
    return "the result changes from run to run: look for a race or uninitialized memory"
