"""Which of the processor's instructions the native kernels use."""

import os

import torch  # noqa: F401  (first, so that the native module finds torch's OpenMP library loaded and shares it)
from core_engine.plugin import ConfigError

from core_engine_builtin.cpu import _native

LIMIT_VARIABLE = "CORE_ENGINE_MAX_ISA"
NAMES = _native.ISA_NAMES
"""Those of this build, by rising rank."""


def choose_isa() -> _native.Isa:
    """The best that both the processor and the environment allow."""
    limit = os.environ.get(LIMIT_VARIABLE) or NAMES[-1]
    if limit.lower() not in NAMES:
        raise ConfigError(f"{LIMIT_VARIABLE} is {limit!r}\n  fix: unset it, or use one of {', '.join(NAMES)}")
    allowed = NAMES[: NAMES.index(limit.lower()) + 1]
    return [isa for isa in _native.supported_isas() if isa.name in allowed][-1]
