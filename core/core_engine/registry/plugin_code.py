"""Running a stranger's code in our process."""

import re
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Self

from core_engine.registry.remedies import INSTALL_CUDA_TORCH, INSTALL_DRIVER

# A missing runtime, such as libcudart, is not among these: it means a build for another toolkit.
_NO_DRIVER = re.compile(
    r"\b(libcuda|libnvidia-ml|libhsa-runtime64|libze_loader)\.so\S*:? cannot|(no|not find) \w+ driver|no CUDA GPUs"
    r"|NVML Shared Library Not Found",
    re.IGNORECASE,
)
_NO_CUDA_IN_TORCH = re.compile(
    r"\blib(torch|c10)_cuda\.so\S*:? cannot|not compiled with CUDA|'torch\._C' has no attribute '_cuda"
    r"|dummy base class|requires CUDA support"
)


class PluginCode:
    """A context that keeps what its body raises, SystemExit included, and sends what it prints to standard error."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._redirection = redirect_stdout(sys.stderr)

    def __enter__(self) -> Self:
        self._redirection.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._redirection.__exit__(None, None, None)
        self.error = error
        return not isinstance(error, KeyboardInterrupt)

    @property
    def description(self) -> str:
        """The error's own words, and the line that raised it unless that is ours or Python's import machinery."""
        *_, last = [None, *traceback.extract_tb(self.error.__traceback__ if self.error else None)]
        words = f"{type(self.error).__name__}: {self.error}"
        if last is None or last.filename.startswith(("<", str(Path(__file__).parent))):
            return words
        return f"{words} ({last.filename}, line {last.lineno})"

    @property
    def lack(self) -> str | None:
        """The remedy, if sound code has failed for want of something on this machine."""
        if _NO_DRIVER.search(str(self.error)):
            return INSTALL_DRIVER
        return INSTALL_CUDA_TORCH if _NO_CUDA_IN_TORCH.search(str(self.error)) else None
