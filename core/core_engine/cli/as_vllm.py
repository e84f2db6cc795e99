"""Run a program so that its `import vllm` gets this engine."""

import os
import signal
import sys
from argparse import PARSER, ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from core_engine.contracts.errors import ConfigError, EngineError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("program", nargs=PARSER, metavar="COMMAND", help="The program and its arguments, after `--`.")


def run(args: Namespace) -> int:
    command = args.program[1:] if args.program[0] == "--" else args.program
    if command[:1] == ["vllm"]:
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *command[1:]]
    # Found without being imported: the core does not depend on it.
    package = find_spec("core_engine_vllm")
    if package is None or package.origin is None:
        raise EngineError("core_engine_vllm is missing from this installation\n  fix: reinstall core-engine")
    site = str(Path(package.origin).with_name("site"))
    environment = {
        "RAY_RUNTIME_ENV_HOOK": "core_engine_vllm.ray_hook.with_vllm",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
    }
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}") from error
