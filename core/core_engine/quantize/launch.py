"""Starts the writer, and moves its checkpoint into place only once that is whole."""

import json
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from core_engine.contracts import features
from core_engine.contracts.errors import ConfigError, EngineError
from core_engine.quantize.lending import lend
from core_engine.quantize.order import CHECKPOINT_FOLDER, ERROR_FILE, ORDER_FILE, Order
from core_engine.quantize.source import copy_tokenizer, dense_folder
from core_engine.registry import discover
from core_engine.registry.report import Plugin

logger = logging.getLogger(__name__)


def quantize(order: Order, *, out: Path, revision: str | None = None, python: str | None = None) -> None:
    plugin = discover().find("quantization", order.method)
    if features.CALIBRATION not in plugin.descriptor.features and (order.texts or order.calibration_tokens):
        logger.warning("%s does not calibrate, so the calibration options change nothing", order.method)
    out = out.absolute()
    _refuse_if_taken(out)
    python = None if python is None else _interpreter(python)
    with dense_folder(order, revision) as dense, _scratch_folder(out) as scratch:
        (scratch / ORDER_FILE).write_text(json.dumps(asdict(replace(order, model=str(dense)))))
        _run_writer(scratch, plugin, python)
        copy_tokenizer(dense, scratch / CHECKPOINT_FOLDER)


def _refuse_if_taken(out: Path, *, but_for: Path | None = None) -> None:
    if os.path.lexists(out) and not (out.is_dir() and set(out.iterdir()) <= {but_for}):
        raise ConfigError(f"{out} already exists, and is never overwritten\n  fix: give --out a new or empty folder")


def _interpreter(python: str) -> str:
    if (found := shutil.which(python)) is None:
        raise ConfigError(f"--python {python} is not a program\n  fix: name an environment's bin/python")
    return os.path.abspath(found)  # following the link would lead out of a virtual environment


@contextmanager
def _scratch_folder(out: Path) -> Iterator[Path]:
    """A hidden folder on the file system of `out`. Its checkpoint becomes `out` if the block ends well."""
    try:
        nearest = next(folder for folder in (out, *out.parents) if folder.exists())
        with TemporaryDirectory(prefix=".quantizing-", dir=nearest) as name:
            scratch = Path(name)
            checkpoint = scratch / CHECKPOINT_FOLDER
            checkpoint.mkdir()
            yield scratch
            _refuse_if_taken(out, but_for=scratch)
            if out.exists():  # it may be a mount point, or somebody's working folder, so it stays
                for file in sorted(checkpoint.iterdir(), key=lambda file: file.name == "config.json"):
                    file.rename(out / file.name)
            else:
                out.parent.mkdir(parents=True, exist_ok=True)
                checkpoint.rename(out)
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error}") from error


def _run_writer(scratch: Path, plugin: Plugin, python: str | None) -> None:
    # The model is on disk by now, and some libraries would fetch kernels or data sets when they can.
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    if not os.isatty(2):  # the libraries would draw their bars into a log
        environment |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if python is not None:
        lend(plugin, scratch / "lent")
        paths = [str(scratch / "lent")]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [python or sys.executable, "-m", "core_engine.quantize.writer"]
    process = subprocess.Popen(command, cwd=scratch, env=environment, stdin=subprocess.DEVNULL, stdout=2)
    try:
        status = process.wait()
    finally:
        process.kill()
        process.wait()
    if (scratch / ERROR_FILE).exists():
        where = f"\n  (in the environment of {python})" if python else ""
        raise EngineError((scratch / ERROR_FILE).read_text(encoding="utf-8") + where)
    if status < 0:
        raise EngineError(f"the writer was killed by signal {-status}; 9 usually means that memory ran out")
    if status or not any((scratch / CHECKPOINT_FOLDER).iterdir()):
        raise EngineError(
            f"{command[0]} ended with status {status} and wrote no checkpoint\n"
            "  it needs Python 3.11 or later, with torch, transformers and the method's library"
        )
