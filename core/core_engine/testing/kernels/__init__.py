"""Cases for kernels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from core_engine.contracts.features import PACKED_FORMS, PACKED_WEIGHTS
from core_engine.contracts.kernels import UNRECORDED_BODIES, Kernels, KernelSpec
from core_engine.testing.cases import Case, Failed, skip_for
from core_engine.testing.kernels import sampling
from core_engine.testing.kernels.mistakes import Mistake, mistakes
from core_engine.testing.kernels.operands import Operands
from core_engine.testing.kernels.scenarios import Scenario, dense_scenarios, packed_scenarios
from core_engine.testing.subject import Device, Subject
from core_engine.testing.tensors import TOLERANCES, constant_factor, difference

INT8_TOLERANCE = 6e-2
"""Packed kernels may round their inputs to int8, except in float32."""

Tensors = dict[str, Tensor]


def cases(subject: Subject) -> Iterator[Case]:
    for device in subject.devices():
        yield from cases_on(subject, device)


def cases_on(subject: Subject, device: Device) -> Iterator[Case]:
    for scenario in dense_scenarios():
        yield Case(f"{scenario.name} [{device.dtype}]", Experiment(subject, device, scenario, packed=False).check)
    if not subject.claims(PACKED_WEIGHTS):
        yield Case(f"packed weights [{device.dtype}]", partial(skip_for, [f"{PACKED_WEIGHTS} is not claimed"]))
        return
    lacking = [feature for feature in PACKED_FORMS if not subject.claims(feature)]
    for scenario in packed_scenarios():
        if scenario.features.isdisjoint(lacking):
            yield Case(f"{scenario.name} [{device.dtype}]", Experiment(subject, device, scenario, packed=True).check)
    for feature in lacking:
        yield Case(f"packed, {feature} [{device.dtype}]", partial(skip_for, [f"{feature} is not claimed"]))


@dataclass(frozen=True)
class Experiment:
    subject: Subject
    device: Device
    scenario: Scenario
    packed: bool

    def check(self) -> None:
        skip_for(self.subject.implementation.unsupported(spec=self._spec))
        for tokens in self.scenario.tokens:
            expected = self._expected(tokens)
            if wrong := self._difference(self._found(tokens), expected):
                raise Failed(self._describe(tokens, wrong), partial(self._diagnose, tokens))
            if self._is_recorded and (wrong := self._wrong_in_replay(tokens, expected)):
                cause = "it is right when called and wrong when replayed: part of it is not recorded"
                raise Failed(f"{self._describe(tokens, wrong)}\nlikely cause: {cause}")

    @property
    def _is_recorded(self) -> bool:
        if self.scenario.bind.func in sampling.OPERATIONS:
            return False
        methods = (getattr(self.subject.implementation, name) for name in self.scenario.methods)
        return bool(self.subject.capture_on(self.device)) and not any(one in UNRECORDED_BODIES for one in methods)

    @property
    def _spec(self) -> KernelSpec:
        return KernelSpec(
            device=self.device.name,
            dtype=self.device.dtype,
            activation_dtype=self.device.activation_dtype,
            max_tokens=max(self.scenario.tokens),
            packed_weights=self.packed,
        )

    def _found(self, tokens: int, *, strided: bool = True, captured: bool = False) -> Tensors:
        kernels = self.subject.implementation(spec=self._spec)
        return self._run(kernels, Operands(self._spec, tokens, strided=strided), captured=captured)

    def _wrong_in_replay(self, tokens: int, expected: Tensors) -> str | None:
        try:
            return self._difference(self._found(tokens, captured=True), expected)
        except Failed as failure:
            return str(failure)

    def _expected(self, tokens: int, mistake: Mistake | None = None) -> Tensors:
        exact = replace(self._spec, device="cpu", dtype="float32", activation_dtype="float32")
        kernels = self.subject.reference("kernels")(spec=exact)
        if mistake is not None:
            mistake.plant(kernels)
        return self._run(kernels, Operands(self._spec, tokens, exact=True))

    def _run(self, kernels: Kernels, operands: Operands, *, captured: bool = False) -> Tensors:
        call = self.scenario.bind(kernels, operands)
        if captured:
            call = self.device.worker.capture(run=call)
        operands.refill()
        call()
        operands.buffers.check_surroundings()
        for check in operands.checks:
            check()
        return {name: tensor.cpu() for name, tensor in operands.tensors.items()}

    def _difference(self, found: Tensors, expected: Tensors) -> str | None:
        rounds_to_int8 = self.packed and self.device.dtype != "float32"
        tolerance = self.scenario.slack * (INT8_TOLERANCE if rounds_to_int8 else TOLERANCES[self.device.dtype])
        for name, tensor in found.items():
            ours, theirs = tensor.float(), expected[name].float()
            alike = (ours.isnan() & theirs.isnan()) | (ours.isinf() & (ours == theirs))
            ours, theirs = ours.masked_fill(alike, 0), theirs.masked_fill(alike, 0)
            if wrong := difference(ours, theirs, tolerance if tensor.is_floating_point() else 0):
                return f"`{name}` {wrong}"
        return None

    def _describe(self, tokens: int, wrong: str) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.scenario.bind.keywords.items())
        return f"tokens={tokens}, {arguments}\n{self._spec}\nafterwards {wrong}"

    def _diagnose(self, tokens: int) -> str | None:
        found, expected = self._found(tokens, strided=False), self._expected(tokens)
        if not self._difference(found, expected):
            return "tensors are taken to be contiguous; follow their strides"
        for mistake in mistakes():
            if not self._difference(found, self._expected(tokens, mistake)):
                return mistake.cause
        if "out" not in found:
            return None
        if found["out"].isnan().all():
            return "`out` is not written, or is added to instead of overwritten"
        if not self._difference({"out": found["out"]}, expected):
            return "an operand other than `out` is left with the wrong values"
        factor = constant_factor(found["out"].float(), expected["out"])
        if not self._difference(found, {**expected, "out": factor * expected["out"]}):
            return f"wrong scale: the result is {factor:.4g} times what it should be"
        return None
