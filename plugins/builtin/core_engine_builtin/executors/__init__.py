"""Executors for one machine."""

from core_engine.plugin import Descriptor, features, hookimpl


@hookimpl
def core_engine_executor() -> list[Descriptor]:
    return [
        Descriptor(
            name="uni", implementation="core_engine_builtin.executors.uni:UniExecutor", contract="1.0", priority=100
        ),
        Descriptor(
            name="mp",
            implementation="core_engine_builtin.executors.mp:MpExecutor",
            contract="1.0",
            priority=50,
            features=frozenset({features.TENSOR_PARALLEL, features.DATA_PARALLEL, features.OWN_PROCESSES}),
        ),
        Descriptor(
            name="external_launcher",
            implementation="core_engine_builtin.executors.external_launcher:ExternalLauncherExecutor",
            contract="1.0",
        ),
    ]
