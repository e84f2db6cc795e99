"""Executors for one machine."""

from core_engine.plugin import Descriptor, hookimpl


@hookimpl
def core_engine_executor() -> list[Descriptor]:
    return [
        Descriptor(
            name="uni", implementation="core_engine_builtin.executors.uni:UniExecutor", contract="1.0", priority=100
        )
    ]
