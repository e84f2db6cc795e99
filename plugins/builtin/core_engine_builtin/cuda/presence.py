"""Finds an NVIDIA card that torch does not, and says what stands between the two."""

import os
import shlex
import sys
from pathlib import Path

import torch
from core_engine.plugin import IdleDevice

ROOT = Path("/")
NVIDIA, DISPLAY_CONTROLLER = "0x10de", "0x03"


def idle_card() -> IdleDevice | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return None
    if not (reachable := _driver_offers_a_card()) and not _on_the_bus():
        return None
    if torch.version.cuda is None:
        # The same release, so that whatever was compiled against it goes on working.
        release = f"torch=={torch.__version__.partition('+')[0]}"
        install = shlex.join([sys.executable, "-m", "pip", "install", "--force-reinstall", release])
        return IdleDevice(
            problem=f"this machine has an NVIDIA card, and torch {torch.__version__} is built without CUDA",
            remedy=f"install a CUDA build from PyPI: {install}",
            expected=False,
        )
    if not reachable:  # as on a laptop, or in a container that sees its host's bus
        return IdleDevice(
            problem="this machine has an NVIDIA card, and no driver offers it to this process",
            remedy="install NVIDIA's driver, or start the container with --gpus all",
            expected=False,
        )
    return IdleDevice(
        problem=f"this machine has an NVIDIA card, and torch {torch.__version__} cannot open it",
        remedy=f"update the driver until nvidia-smi shows CUDA {torch.version.cuda}, or install a torch that is built "
        "for the version it shows; check CUDA_VISIBLE_DEVICES too",
        expected=True,
    )


def _driver_offers_a_card() -> bool:
    """A job scheduler leaves the files of other jobs' cards in place, but denies access to them."""
    under_wsl = (ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
    return under_wsl or any(os.access(node, os.R_OK | os.W_OK) for node in ROOT.glob("dev/nvidia[0-9]*"))


def _on_the_bus() -> bool:
    return any(
        vendor.read_text().startswith(NVIDIA) and vendor.with_name("class").read_text().startswith(DISPLAY_CONTROLLER)
        for vendor in ROOT.glob("sys/bus/pci/devices/*/vendor")
    )
