"""Cases for kernels."""

from collections.abc import Iterator
from functools import partial
from math import inf

from core_engine.contracts.features import PACKED_FORMS, PACKED_WEIGHTS
from core_engine.contracts.partial_kernels import PartialKernels, backed_by
from core_engine.testing.cases import Case, skip_for
from core_engine.testing.kernels.mistakes import mistakes
from core_engine.testing.kernels.scenarios import dense_scenarios, packed_scenarios
from core_engine.testing.subject import Subject
from core_engine.trials.device import Device
from core_engine.trials.failures import Failed, WrongInReplay
from core_engine.trials.kernels.scenario import Scenario
from core_engine.trials.kernels.trial import KernelTrial
from core_engine.trials.tensors import constant_factor


def cases(subject: Subject) -> Iterator[Case]:
    for device in subject.devices():
        yield from cases_on(subject, device)


def cases_on(subject: Subject, device: Device) -> Iterator[Case]:
    for scenario in dense_scenarios():
        yield Case(f"{scenario.name} [{device.dtype}]", partial(_check, subject, device, scenario, packed=False))
    if not subject.claims(PACKED_WEIGHTS):
        yield Case(f"packed weights [{device.dtype}]", partial(skip_for, [f"{PACKED_WEIGHTS} is not claimed"]))
        return
    lacking = [feature for feature in PACKED_FORMS if not subject.claims(feature)]
    for scenario in packed_scenarios():
        if scenario.features.isdisjoint(lacking):
            yield Case(f"{scenario.name} [{device.dtype}]", partial(_check, subject, device, scenario, packed=True))
    for feature in lacking:
        yield Case(f"packed, {feature} [{device.dtype}]", partial(skip_for, [f"{feature} is not claimed"]))


def _check(subject: Subject, device: Device, scenario: Scenario, *, packed: bool) -> None:
    kernels, reference = subject.implementation, subject.reference("kernels")
    trial = KernelTrial(
        implementation=backed_by(kernels, reference) if issubclass(kernels, PartialKernels) else kernels,
        reference=reference,
        device=device,
        scenario=scenario,
        packed=packed,
        recorded_rows=inf if subject.capture_on(device) else 0,
    )
    skip_for(subject.implementation.unsupported(spec=trial.spec))
    for tokens in scenario.tokens:
        try:
            trial.check(tokens)
        except Failed as failure:
            message = f"{trial.describe(tokens)}\n{trial.spec}\n{failure}"
            if isinstance(failure, WrongInReplay):
                cause = "it is right when called and wrong when replayed: part of it is not recorded"
                raise Failed(f"{message}\nlikely cause: {cause}") from failure
            raise Failed(message, partial(_diagnose, trial, tokens)) from failure


def _diagnose(trial: KernelTrial, tokens: int) -> str | None:
    try:
        found, expected = trial.found(tokens, strided=False), trial.expected(tokens)
    except Failed:
        return None
    if not trial.difference(found, expected):
        return "tensors are taken to be contiguous; follow their strides"
    for mistake in mistakes():
        mistake.plant(oracle := trial.oracle())
        if not trial.difference(found, trial.expected(tokens, oracle)):
            return mistake.cause
    if "out" not in found:
        return None
    if found["out"].isnan().all():
        return "`out` is not written, or is added to instead of overwritten"
    if not trial.difference({"out": found["out"]}, expected):
        return "an operand other than `out` is left with the wrong values"
    factor = constant_factor(found["out"].float(), expected["out"])
    if not trial.difference(found, {**expected, "out": factor * expected["out"]}):
        return f"wrong scale: the result is {factor:.4g} times what it should be"
    return None
