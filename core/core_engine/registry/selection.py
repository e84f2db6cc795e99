"""Choosing one backend of each kind for a model, with the reason why every other one lost."""

import logging
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import takewhile
from types import MappingProxyType
from typing import Any

from core_engine.config.args import EngineArgs
from core_engine.config.model import ModelDescription
from core_engine.config.setup import ModelSetup
from core_engine.contracts import features
from core_engine.contracts.errors import PluginError
from core_engine.contracts.executor import ExecutorSpec
from core_engine.contracts.hooks import Kind
from core_engine.contracts.partial_kernels import PartialKernels, features_left_to_the_rest
from core_engine.contracts.worker import DeviceSpec
from core_engine.registry.devices import advice_on_idle_devices, usable_dtype
from core_engine.registry.options import idle_options
from core_engine.registry.plugin_code import PluginCode
from core_engine.registry.registry import Registry, disabled_names, refusal
from core_engine.registry.remedies import do_without
from core_engine.registry.report import DISABLE_VARIABLE, Finding, Plugin, problems_in, status_of
from core_engine.registry.slips import feature_slips, method_slips

logger = logging.getLogger(__name__)

FLAGS: Mapping[Kind, str] = {
    "loader": "--load-format",
    "architecture": "--model-impl",
    "worker": "--device",
    "attention": "--attention-backend",
    "kernels": "--kernel-backend",
    "executor": "--distributed-executor-backend",
}
CPU_STEP_TOKENS = 512
ACCELERATOR_STEP_TOKENS = 4096

Failures = Mapping[tuple[str, str], str]
"""By kind and name, the error of each backend that has failed its self-test."""

Settle = Callable[[Any, Any], Any]
"""Given a candidate's class and a spec, the spec with what depends on that class filled in."""


@dataclass(frozen=True, kw_only=True)
class Rejection:
    kind: Kind
    name: str
    reasons: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Choices:
    names: Mapping[Kind, str]
    """Without "quantization" for a dense model."""
    kernels: tuple[str, ...]
    """The chosen plugin, and those to which it leaves operations."""
    setup: ModelSetup
    device: DeviceSpec
    executor: ExecutorSpec
    """Of replica 0."""
    rejected: tuple[Rejection, ...]
    advice: tuple[str, ...]
    """How to use each faster device that stands idle, and what else makes this choice a poor one."""
    same_bits: bool
    """Whether the backends promise that no other row of a step changes a row's result."""


def choose_backends(
    registry: Registry, args: EngineArgs, model: ModelDescription, failed: Failures = MappingProxyType({})
) -> Choices:
    """Only the chosen backends are imported, and those of higher priority that had to be asked."""
    asked: dict[Kind, str | None] = {
        "worker": args.device,
        "attention": args.attention_backend,
        "kernels": args.kernel_backend,
        "quantization": model.quantization,
        "executor": args.distributed_executor_backend,
    }
    named = {kind: name for kind, name in asked.items() if name is not None and name != "auto"}
    selector = _Selector(registry, named, failed)

    device = DeviceSpec(
        dtype=model.dtype,
        world_size=args.tensor_parallel_size,
        memory_utilization=args.gpu_memory_utilization,
        timeout_seconds=args.worker_timeout,
    )
    worker = selector.choose("worker", [device])
    advice = advice_on_idle_devices(registry, selector.tried_in_vain("worker"), selector.chosen["worker"])
    device = replace(device, dtype=usable_dtype(worker, device, stated=args.dtype != "auto"))
    model = replace(model, dtype=device.dtype)
    device_type = selector.chosen["worker"].descriptor.devices[0]
    budget = args.max_num_batched_tokens or (CPU_STEP_TOKENS if device_type == "cpu" else ACCELERATOR_STEP_TOKENS)
    setup = ModelSetup(
        model=model,
        activation_dtype=worker.activation_dtype(dtype=model.dtype),
        block_size=0,  # until an attention backend is there to say
        max_sequences=args.max_num_seqs,
        max_tokens=max(budget, _room_for_a_span(args, model)),
        token_budget=budget if model.pooler else None,
        max_model_len=args.max_model_len or model.default_length,
        world_size=args.tensor_parallel_size,
        quantize_head=args.quantize_head,
        can_sleep=args.enable_sleep_mode,
        adapter_slots=args.max_loras if args.enable_lora else int(model.adapter is not None),
        max_adapter_rank=args.max_lora_rank,
        byte_cache={"auto": None, "fp8": "fp8_e4m3"}.get(args.kv_cache_dtype, args.kv_cache_dtype),
    )
    executor = ExecutorSpec(
        device_type=device_type,
        world_size=args.tensor_parallel_size,
        num_replicas=args.data_parallel_size,
        timeout_seconds=args.worker_timeout,
        isolated=args.isolate_workers,
    )

    def block_size(attention: Any) -> int:
        return args.block_size or attention.default_block_size()

    attention = selector.choose(
        "attention", setup.attention_specs(device_type), lambda cls, spec: replace(spec, block_size=block_size(cls))
    )
    kernels = selector.choose_kernels(setup.kernel_spec(device_type))
    if model.quantization is not None:
        selector.choose("quantization", [setup.quantization_spec()])
    selector.choose("executor", [executor])

    capture = worker.capture_plan()
    shared = selector.chosen["attention"].descriptor.features.intersection(*(k.descriptor.features for k in kernels))
    eager = args.enforce_eager or (capture is not None and capture.feature not in shared)
    backends = {kind: plugin.name for kind, plugin in selector.chosen.items()}
    names: dict[Kind, str] = {"loader": model.loader, "architecture": model.architecture, **backends}
    used = [*kernels, *(registry.find(kind, name) for kind, name in names.items() if registry.has(kind, name))]
    advice += tuple(f"the {kind} backend {name!r} failed its self-test" for kind, name in failed)
    advice += tuple(idle_options(registry.plugins, used, args.plugin_options or ()))
    return Choices(
        names=names,
        kernels=tuple(plugin.name for plugin in kernels),
        setup=replace(setup, block_size=block_size(attention), enforce_eager=eager),
        device=device,
        executor=executor,
        rejected=(
            *(Rejection(kind="architecture", name=name, reasons=(why,)) for name, why in model.passed_over),
            *selector.rejected,
        ),
        advice=advice,
        same_bits=features.SAME_BITS in shared,
    )


def _room_for_a_span(args: EngineArgs, model: ModelDescription) -> int:
    """A span is never cut, so a step holds the longest beside a token of every sequence that is decoding."""
    span = min(model.spec.longest_span, args.max_model_len or model.max_positions)
    return span + args.max_num_seqs - 1 if span and not model.pooler else span


def _as_it_is(cls: Any, spec: Any) -> Any:
    return spec


class _Selector:
    def __init__(self, registry: Registry, asked: Mapping[Kind, str], failed: Failures) -> None:
        self._registry, self._failed = registry, failed
        self._asked = self._sound(asked)
        self.chosen: dict[Kind, Plugin] = {}
        self.rejected: list[Rejection] = []
        self._taken: Sequence[Plugin] = ()
        for entry in registry.broken:
            logger.warning("%s", refusal(entry, [entry.problem]))

    def _sound(self, asked: Mapping[Kind, str]) -> dict[Kind, Plugin]:
        """The plugins asked for by name. What is wrong with any of them is said at once, whatever the device."""
        plugins, refusals = {}, []
        for kind, name in asked.items():
            try:
                plugins[kind] = plugin = self._registry.find(kind, name)
            except PluginError as error:
                refusals.append(str(error))
                continue
            findings = self._registry.checker.load(plugin)[1]
            if status_of(findings) == "incompatible":
                refusals.append(_refusal_by_name(plugin, problems_in(findings)))
        if refusals:
            raise PluginError("\n".join(refusals))
        return plugins

    def choose(self, kind: Kind, specs: Sequence[Any], settle: Settle = _as_it_is) -> Any:
        """The class that serves all of `specs`."""
        losers = []
        for plugin in self._candidates(kind):
            if not (problems := self._why_not(plugin, specs, settle)):
                self.chosen[kind] = plugin
            elif plugin is self._asked.get(kind):
                raise PluginError(_refusal_by_name(plugin, problems))
            else:
                losers.append((plugin, problems))
        if kind not in self.chosen:
            raise PluginError(self._none_fits(kind, losers))
        for plugin, problems in losers:
            self.rejected.append(Rejection(kind=kind, name=plugin.name, reasons=tuple(p.message for p in problems)))
            if status_of(problems) == "incompatible":
                logger.warning("%s\n  using %r instead", refusal(plugin, problems), self.chosen[kind].name)
        winner = self.chosen[kind]
        cls: Any = self._registry.checker.load(winner)[0]
        for slip in (*winner.slips, *method_slips(kind, cls)):
            logger.warning("%s: %s", winner, slip)
        return cls

    def choose_kernels(self, spec: Any) -> list[Plugin]:
        """After a plugin that writes only some operations comes the best of the others, until one writes them all."""
        cls, chain = self.choose("kernels", [spec]), [self.chosen["kernels"]]
        while issubclass(cls, PartialKernels):
            selector = copy(self)
            selector.chosen, selector.rejected = {"worker": self.chosen["worker"]}, self.rejected.copy()
            selector._asked, selector._taken = {}, chain
            cls = selector.choose("kernels", [spec])
            chain.append(selector.chosen["kernels"])
        behind = {("kernels", plugin.name) for plugin in chain}
        self.rejected = [loser for loser in self.rejected if (loser.kind, loser.name) not in behind]
        return chain

    def tried_in_vain(self, kind: Kind) -> list[Plugin]:
        """Those that would have been taken before the chosen one, had they worked."""
        candidates = [] if kind in self._asked else self._candidates(kind)
        ahead = takewhile(lambda plugin: plugin is not self.chosen.get(kind), candidates)
        return [plugin for plugin in ahead if plugin.descriptor.priority >= 0]

    def _candidates(self, kind: Kind) -> list[Plugin]:
        candidates = [plugin for plugin in self._registry.of_kind(kind) if plugin not in self._taken]
        if kind == "worker":
            candidates.sort(key=lambda worker: bool(self._named_for_other_devices(worker)))
        return candidates

    def _none_fits(self, kind: Kind, losers: Sequence[tuple[Plugin, list[Finding]]]) -> str:
        """Those for another device come down to one line: the flag that takes that device."""
        worker = self.chosen.get("worker")
        elsewhere = [plugin for plugin, _ in losers if worker and not _runs_on(plugin, worker)]
        refusals = [refusal(plugin, problems) for plugin, problems in losers if plugin not in elsewhere]
        lines = [f"no {kind} backend can serve this model here:", *(refusals or ["none is installed and enabled"])]
        if disabled := disabled_names():
            lines.append(f"{DISABLE_VARIABLE} switches off {', '.join(disabled)}")
        for other in self._registry.of_kind("worker"):
            if other not in self.tried_in_vain("worker") and any(_runs_on(plugin, other) for plugin in elsewhere):
                lines.append(f"or:  {FLAGS['worker']} {other.name}")
        return "\n".join(lines)

    def _why_not(self, plugin: Plugin, specs: Sequence[Any], settle: Settle) -> list[Finding]:
        """The cheapest questions come first, so that a plugin is imported only if it can still win."""
        asked, checker = self._asked.get(plugin.kind), self._registry.checker
        if (error := self._failed.get((plugin.kind, plugin.name))) is not None:
            remedy = f"reinstall it or its library; `core-engine check {plugin.kind} {plugin.name}` looks for the cause"
            return [Finding("incompatible", f"it failed its self-test: {error}", remedy)]
        problems = self._unfit(plugin, specs)
        if plugin is not asked:
            if asked is not None:
                why = "reads this model" if plugin.kind == "quantization" else "was asked for"
                return [*problems, _lost(f"{asked.name} {why}")]
            if plugin.descriptor.priority < 0:
                return [*problems, _lost("it is used only when asked for by name")]
            if plugin.kind in self.chosen:
                return problems or [self._outranked(plugin)]
            if plugin.kind == "worker" and self._would_leave_a_failed_device(plugin):
                reason = "it takes the place of a faster device only when asked for by name"
                return problems or [Finding("unavailable", reason, f"{FLAGS['worker']} {plugin.name}")]
            if (worker := self.chosen.get("worker")) and worker.descriptor.devices[0] in plugin.descriptor.slow_on:
                return problems or [_too_slow(plugin, worker)]
            if problems := problems or problems_in(checker.read(plugin).findings):
                return problems
        cls, findings = checker.load(plugin)
        return problems_in(findings + problems) or objections(plugin, cls, specs, settle)

    def _unfit(self, plugin: Plugin, specs: Sequence[Any]) -> list[Finding]:
        """What the descriptor rules out."""
        descriptor, problems = plugin.descriptor, []
        if (worker := self.chosen.get("worker")) and plugin.kind != "worker" and not _runs_on(plugin, worker):
            wanted = {other.name for other in self._registry.of_kind("worker") if _runs_on(plugin, other)}
            why = [reason for r in self.rejected if r.kind == "worker" and r.name in wanted for reason in r.reasons]
            message = f"it runs on {' or '.join(descriptor.devices)}, and the device is {worker.descriptor.devices[0]}"
            problems.append(_lost(f"{message} ({'; '.join(why)})" if why else message))
        lacking = {feature for spec in specs for feature in spec.features} - descriptor.features
        if lacking and not problems and plugin.kind == "kernels" and self._may_win(plugin):
            lacking -= features_left_to_the_rest(self._registry.checker.load(plugin)[0] or object)
        if lacking:
            message = f"it does not support {', '.join(sorted(lacking))}, which is needed here"
            message += "".join(f"; {slip}" for slip in feature_slips(descriptor))
            remedy = "--kv-cache-dtype auto" if lacking <= {features.INT8_CACHE, features.FP8_CACHE} else ""
            problems.append(Finding("unavailable", message, remedy))
        return problems

    def _may_win(self, plugin: Plugin) -> bool:
        if plugin.kind in self._asked:
            return plugin is self._asked[plugin.kind]
        return plugin.kind not in self.chosen and plugin.descriptor.priority >= 0

    def _would_leave_a_failed_device(self, worker: Plugin) -> bool:
        failed = (self._registry.descriptor("worker", name) for kind, name in self._failed if kind == "worker")
        return worker.descriptor.devices[0] == "cpu" and any(one.devices[0] != "cpu" for one in failed)

    def _named_for_other_devices(self, worker: Plugin) -> list[Plugin]:
        return [plugin for plugin in self._asked.values() if not _runs_on(plugin, worker)]

    def _outranked(self, plugin: Plugin) -> Finding:
        if plugin.kind == "worker" and (named := self._named_for_other_devices(plugin)):
            return _lost(f"{named[0]} does not run on it")
        winner = self.chosen[plugin.kind]
        return _lost(
            f"{winner.name} comes first: priority {winner.descriptor.priority} to {plugin.descriptor.priority}"
        )


def _runs_on(plugin: Plugin, worker: Plugin) -> bool:
    return not plugin.descriptor.devices or worker.descriptor.devices[0] in plugin.descriptor.devices


def _lost(reason: str) -> Finding:
    return Finding("unavailable", reason)


def _too_slow(plugin: Plugin, worker: Plugin) -> Finding:
    remedy = f"{FLAGS[plugin.kind]} {plugin.name}, if speed does not matter" if plugin.kind in FLAGS else ""
    message = f"it is slow on {worker.descriptor.devices[0]}, so it is used there only when asked for by name"
    return Finding("unavailable", message, remedy)


def objections(plugin: Plugin, cls: Any, specs: Sequence[Any], settle: Settle = _as_it_is) -> list[Finding]:
    """The class's own reasons for not serving `specs`."""
    with PluginCode() as attempt:
        answers = [cls.unsupported(spec=settle(cls, spec)) for spec in specs]
        if not any(isinstance(answer, str) for answer in answers):
            return problems_in(_lost(str(reason)) for answer in answers for reason in answer)
    fault = attempt.description if attempt.error else "it returned a string, not a list of them"
    return [Finding("incompatible", f"{cls.__name__}.unsupported() failed: {fault}", do_without(plugin))]


def _refusal_by_name(plugin: Plugin, problems: Sequence[Finding]) -> str:
    if plugin.kind not in FLAGS:
        return refusal(plugin, problems)
    lead = "or: " if any(problem.remedy for problem in problems) else "fix:"
    return f"{refusal(plugin, problems)}\n  {lead} {FLAGS[plugin.kind]} auto"
