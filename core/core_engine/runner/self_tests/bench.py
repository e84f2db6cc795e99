"""Runs the trials of each backend, and says which one is at fault."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import ConfigError, SelfTestError, is_out_of_memory
from core_engine.contracts.hooks import Kind
from core_engine.contracts.worker import Worker
from core_engine.registry import Registry
from core_engine.runner.self_tests.attention import attention_scenarios
from core_engine.runner.self_tests.kernels import KernelScenarios
from core_engine.runner.self_tests.passes import Passes
from core_engine.runner.self_tests.quantization import model_forms, try_method
from core_engine.trials.attention.player import Hazards
from core_engine.trials.attention.trial import AttentionTrial
from core_engine.trials.device import Device
from core_engine.trials.failures import Failed, WrongInReplay, describe
from core_engine.trials.kernels.trial import KernelTrial
from core_engine.trials.tensors import TOLERANCES, Margin, normal
from core_engine.trials.worker import computes

logger = logging.getLogger(__name__)

_MARGIN = Margin(factor=1.5, least=5e-3, pooled=True)
"""The least lets float32 products use TF32."""


class Bench:
    def __init__(
        self,
        registry: Registry,
        names: Mapping[Kind, str],
        kernels: Sequence[str],
        setup: ModelSetup,
        worker: Worker,
        passes: Passes,
    ) -> None:
        self._registry, self._names, self._kernels, self._setup, self._passes = registry, names, kernels, setup, passes
        self._device = Device(worker=worker, dtype=setup.model.dtype, activation_dtype=setup.activation_dtype)
        self._capture = None if setup.enforce_eager else worker.capture_plan()
        self._margin = _MARGIN

    @torch.inference_mode()
    def run(self) -> None:
        with self._blaming("worker", self._names["worker"]):
            computes(self._device)
        if any(map(_rounds_products, {"cpu", self._device.name})):
            self._margin = replace(_MARGIN, least=_MARGIN.factor * TOLERANCES["bfloat16"])
        try:
            self._try_attention()
        except SelfTestError as error:
            if isinstance(error.__cause__, WrongInReplay):
                self._blame_the_worker_if_kernels_fail_alike()
            raise
        self._try_kernels()

    def _blame_the_worker_if_kernels_fail_alike(self) -> None:
        try:
            self._try_kernels()
        except SelfTestError as error:
            if isinstance(error.__cause__, WrongInReplay):
                message = f"both attention and kernels are wrong in its replays alone: {error}"
                raise SelfTestError(message, "worker", self._names["worker"]) from error

    def _try_attention(self) -> None:
        name, registry = self._names["attention"], self._registry
        if not self._is_compared("attention", name):
            return
        backend = registry.load("attention", name)
        for spec in dict.fromkeys(self._setup.attention_specs(self._device.name)):
            for scenario in attention_scenarios(spec, backend, self._capture):
                trial = AttentionTrial(
                    implementation=backend,
                    reference=registry.load("attention", "reference"),
                    device=self._device,
                    scenario=scenario,
                    recorded=self._capture is not None,
                    margin=self._margin,
                )
                self._once("attention", name, scenario.name, repr(scenario), partial(_check_attention, trial))

    def _try_kernels(self) -> None:
        registry, weights = self._registry, []
        if name := self._names.get("quantization"):
            with self._blaming("quantization", name):
                method = registry.load("quantization", name)
                weights = try_method(method, self._setup.quantization_spec(), self._device, self._margin)
        # Those behind go first, so that a fault of theirs is not taken for that of the plugin which leans on them.
        for chain in (self._kernels[first:] for first in reversed(range(len(self._kernels)))):
            if not self._is_compared("kernels", chain[0]):
                continue
            kernels, features = registry.load_kernels(chain)
            with self._blaming("kernels", chain[0]):
                instance = kernels(spec=self._setup.kernel_spec(self._device.name))
            forms = model_forms(self._setup, weights, features)
            for scenario, is_replayed in KernelScenarios(self._setup, instance, features, forms).all():
                rows = max(self._capture.sizes) if self._capture and is_replayed else 0
                trial = KernelTrial(
                    implementation=kernels,
                    reference=registry.load("kernels", "reference"),
                    device=self._device,
                    scenario=scenario,
                    packed=scenario.is_packed,
                    recorded_rows=rows,
                    margin=self._margin,
                )
                for tokens in scenario.tokens:
                    title = f"{scenario.name}({trial.describe(tokens)})"
                    facts = repr((chain, title, tokens <= rows))
                    self._once("kernels", chain[0], title, facts, partial(trial.check, tokens))

    def _is_compared(self, kind: Kind, name: str) -> bool:
        if not self._registry.has(kind, "reference"):
            logger.warning("the %s backend %r is not tested, as 'reference' is switched off", kind, name)
            return False
        return name != "reference"

    def _once(self, kind: Kind, name: str, title: str, facts: str, check: Callable[[], None]) -> None:
        if facts not in self._passes:
            with self._blaming(kind, name, f"{title:.300}: "):
                check()
            self._passes.add(facts)

    @contextmanager
    def _blaming(self, kind: Kind, name: str, title: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, ConfigError) or is_out_of_memory(error):  # no other backend is the remedy for these
                raise
            when = "it is right when called, but in a replay: " if isinstance(error, WrongInReplay) else ""
            raise SelfTestError(f"{title}{when}{describe(error)}", kind, name) from error


def _check_attention(trial: AttentionTrial) -> None:
    try:
        if wrong := trial.first_wrong(Hazards()):
            raise Failed(str(wrong))
    except Exception as error:
        if trial.scenario.captured_sizes and not trial.first_wrong(Hazards(captured=False)):
            raise WrongInReplay(describe(error)) from error
        raise


def _rounds_products(device: str) -> bool:
    """A caller may have told torch to multiply float32 in fewer bits, which `reference` then does too."""
    x = normal(torch.Generator().manual_seed(0), 64, 64)
    there = x.to(device)
    return bool(((there @ there).cpu() - x.double() @ x.double()).abs().max() > 1e-3)
