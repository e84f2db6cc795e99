"""The workers of a Ray cluster that was already running inherit nothing from the program, so Ray is told."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def with_vllm(runtime_env: Mapping[str, Any] | None) -> dict[str, Any]:
    """Called by `ray.init` on the job's runtime environment."""
    settings = dict(runtime_env or {})
    variables = dict(settings.get("env_vars") or {})
    site = str(Path(__file__).with_name("site"))
    variables["PYTHONPATH"] = os.pathsep.join([site, variables.get("PYTHONPATH", "${PYTHONPATH}")])
    return settings | {"env_vars": variables}
