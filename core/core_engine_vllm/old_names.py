"""Engine arguments that vLLM has dropped, and that its callers still pass."""

from collections.abc import Mapping
from typing import Any

from core_engine import ConfigError

from core_engine_vllm.defaults import without_defaults

OLD_FLAGS = {"swap_space": float, "worker_use_ray": bool, "max_seq_len_to_capture": int, "task": str}
_TASKS = {"generate": "none", "embed": "embed", "embedding": "embed", "classify": "classify", "score": "auto"}
"""With each one's `convert`."""


def current_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """`swap_space` has nothing to size: a preempted sequence is computed again."""
    options = {name: value for name, value in without_defaults(given).items() if name not in OLD_FLAGS}
    if given.get("worker_use_ray"):
        if options.get("distributed_executor_backend") not in (None, "ray"):
            raise ConfigError("worker_use_ray contradicts distributed_executor_backend; leave out worker_use_ray")
        options["distributed_executor_backend"] = "ray"
    if (task := given.get("task")) not in (None, "auto"):
        if task not in _TASKS:
            raise ConfigError(f"task must be one of {', '.join(_TASKS)}, not {task!r:.60}")
        options = {"runner": "generate" if task == "generate" else "pooling", "convert": _TASKS[task]} | options
    return options
