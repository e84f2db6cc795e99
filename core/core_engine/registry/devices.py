"""What a worker says of its device, turned into errors and advice: nobody gets a slower device or type unawares."""

from collections.abc import Iterable
from typing import Any

from core_engine.contracts.errors import ConfigError, PluginError
from core_engine.contracts.worker import DeviceSpec, IdleDevice
from core_engine.registry.plugin_code import PluginCode
from core_engine.registry.registry import Registry
from core_engine.registry.report import Plugin


def idle_device(worker: Any) -> IdleDevice | None:
    with PluginCode():  # one that cannot be loaded or asked has been reported for that
        if isinstance(idle := worker.idle_device(), IdleDevice):
            return idle
    return None


def advice_on_idle_devices(registry: Registry, failed: Iterable[Plugin], chosen: Plugin) -> tuple[str, ...]:
    """`failed` are the workers that were tried before `chosen`. PluginError if one of them should have worked."""
    advice = []
    for worker in failed:
        if (idle := idle_device(registry.checker.load(worker)[0])) is None:
            continue
        if idle.expected:
            raise PluginError(f"{idle.problem}\n  fix: {idle.remedy}\n  or:  --device {chosen.name}")
        advice.append(f"{idle.problem}; to use it, {idle.remedy}")
    return tuple(advice)


def usable_dtype(worker: Any, device: DeviceSpec, *, stated: bool) -> str:
    dtype: str = worker.usable_dtype(spec=device)
    if stated and dtype != device.dtype:
        raise ConfigError(
            f"dtype='{device.dtype}' was asked for, and the device cannot compute in it\n"
            f"  fix: --dtype {dtype}, which is also what --dtype auto takes here"
        )
    return dtype
