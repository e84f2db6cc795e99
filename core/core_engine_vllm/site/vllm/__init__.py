"""Not vLLM. `core-engine as-vllm` puts this folder on a program's path, and this file hands over to core-engine.

The version is in vllm.egg-info, because a .dist-info folder would be left out of core-engine's wheel.
"""

import sys

try:
    from core_engine_vllm.importer import take_over
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"`core-engine as-vllm` answers `import vllm` with core-engine, which {sys.executable} lacks: {error}\n"
        "  fix: install core-engine in the environment of the program that it runs"
    ) from error

take_over(sys.modules[__name__])
