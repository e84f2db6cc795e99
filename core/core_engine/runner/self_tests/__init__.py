"""Before a weight is read, a worker tries its backends against `reference`. What has passed is not tried again."""

from collections.abc import Mapping, Sequence

from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import SelfTestError
from core_engine.contracts.hooks import Kind
from core_engine.contracts.worker import Worker
from core_engine.registry import Registry
from core_engine.runner.self_tests.passes import Passes

SKIP_VARIABLE = "CORE_ENGINE_SKIP_SELF_TEST"


def self_test(
    registry: Registry, names: Mapping[Kind, str], kernels: Sequence[str], setup: ModelSetup, worker: Worker
) -> None:
    """Raises SelfTestError for the first backend that is wrong. `kernels` is the chosen one and those behind it."""
    if setup.world_size > 1:  # every rank must take part, and their caches may differ
        from core_engine.trials.worker import collective_faults

        if faults := collective_faults(worker):
            raise SelfTestError(faults[0], "worker", names["worker"])

    backends = [(kind, name) for kind, name in names.items() if kind in ("worker", "attention", "quantization")]
    passes = Passes(registry, [*backends, *(("kernels", name) for name in kernels)], worker)
    model = setup.model
    limits = {name: value for name, value in vars(setup).items() if name != "model"}
    everything = repr((limits, model.spec, model.quantization_settings, model.quantize_on_load))
    if everything not in passes:
        from core_engine.runner.self_tests.bench import Bench

        try:
            Bench(registry, names, kernels, setup, worker, passes).run()
            passes.add(everything)
        finally:
            passes.save()
