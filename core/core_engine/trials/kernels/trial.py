"""One scenario, called, replayed and compared."""

from dataclasses import dataclass, replace

from torch import Tensor

from core_engine.contracts.kernels import Kernels, KernelSpec, is_recordable
from core_engine.trials.device import Device
from core_engine.trials.failures import Failed, WrongInReplay, describe
from core_engine.trials.kernels import sampling
from core_engine.trials.kernels.operands import Operands
from core_engine.trials.kernels.scenario import Scenario
from core_engine.trials.tensors import NO_MARGIN, TOLERANCES, Margin

INT8_TOLERANCE = 6e-2
"""Packed kernels may round their inputs to int8, except in float32."""

Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class KernelTrial:
    implementation: type[Kernels]
    reference: type[Kernels]
    device: Device
    scenario: Scenario
    packed: bool
    recorded_rows: float
    """The worker also records and replays each call of up to so many rows."""
    margin: Margin = NO_MARGIN

    @property
    def spec(self) -> KernelSpec:
        return KernelSpec(
            device=self.device.name,
            dtype=self.device.dtype,
            activation_dtype=self.device.activation_dtype,
            max_tokens=max(self.scenario.tokens),
            packed_weights=self.packed,
        )

    def check(self, tokens: int) -> None:
        expected = self.expected(tokens)
        if wrong := self.difference(self.found(tokens), expected):
            raise Failed(f"afterwards {wrong}")
        if self._is_recorded(tokens):
            try:
                wrong = self.difference(self.found(tokens, captured=True), expected)
            except Exception as error:
                raise WrongInReplay(describe(error)) from error
            if wrong:
                raise WrongInReplay(f"afterwards {wrong}")

    def describe(self, tokens: int) -> str:
        return ", ".join(f"{name}={value}" for name, value in {"tokens": tokens, **self.scenario.bind.keywords}.items())

    def found(self, tokens: int, *, strided: bool = True, captured: bool = False) -> Tensors:
        kernels = self.implementation(spec=self.spec)
        return self._run(kernels, Operands(self.spec, tokens, strided=strided), captured=captured)

    def oracle(self) -> Kernels:
        return self.reference(spec=replace(self.spec, device="cpu", dtype="float32", activation_dtype="float32"))

    def expected(self, tokens: int, oracle: Kernels | None = None) -> Tensors:
        return self._run(oracle or self.oracle(), Operands(self.spec, tokens, exact=True))

    def difference(self, found: Tensors, expected: Tensors) -> str | None:
        rounds_to_int8 = self.packed and self.device.dtype != "float32"
        tolerance = self.scenario.slack * (INT8_TOLERANCE if rounds_to_int8 else TOLERANCES[self.device.dtype])
        for name, tensor in found.items():
            ours, theirs = tensor.float(), expected[name].float()
            if ours.equal(theirs):
                continue
            if not theirs.sum().isfinite():
                alike = (ours.isnan() & theirs.isnan()) | (ours.isinf() & (ours == theirs))
                ours, theirs = ours.masked_fill(alike, 0), theirs.masked_fill(alike, 0)
            margin, allowed = (self.margin, tolerance) if tensor.is_floating_point() else (NO_MARGIN, 0.0)
            if wrong := margin.difference(ours, theirs, allowed):
                return f"`{name}` {wrong}"
        return None

    def _is_recorded(self, tokens: int) -> bool:
        if tokens > self.recorded_rows or self.scenario.bind.func in sampling.OPERATIONS:
            return False
        kernels = self.implementation(spec=self.spec)
        return all(is_recordable(getattr(kernels, name)) for name in self.scenario.methods)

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
