"""Parses the command line and turns errors into messages and exit codes."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from core_engine import __version__
from core_engine.cli.plugin_flags import add_plugin_flags
from core_engine.cli.vllm_syntax import plain_words
from core_engine.contracts.errors import EngineError
from core_engine.logs import show_logs
from core_engine.spelling import nearest

COMMANDS = (
    "generate",
    "run-batch",
    "chat",
    "serve",
    "doctor",
    "drift",
    "check",
    "new-plugin",
    "quantize",
    "as-vllm",
    "bench",
)
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The cause and the nearest flag, instead of a screenful of usage."""
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            flags = [flag for action in self._actions for flag in action.option_strings]
            if meant := nearest(unknown[1], flags):
                message += f"; did you mean {meant}?"
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="core-engine", description="Run and serve language models.")
    parser.add_argument("--version", action="version", version=f"core-engine {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        command = command_parser(name)
        commands.add_parser(name, parents=[command], add_help=False, help=command.description)
    return parser


def command_parser(name: str) -> _Parser:
    module = importlib.import_module(f"core_engine.cli.{name.replace('-', '_')}")
    # Abbreviations would break as soon as a later release adds a flag that begins alike.
    parser = _Parser(f"core-engine {name}", description=(module.__doc__ or "").partition("\n")[0], allow_abbrev=False)
    module.add_arguments(parser)
    parser.set_defaults(run=module.run, usage_error=parser.error)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run(lambda: _parse(sys.argv[1:] if argv is None else list(argv)))


def run(parse: Callable[[], argparse.Namespace]) -> int:
    try:
        args = parse()
        show_logs()
        return int(args.run(args))
    except BrokenPipeError:
        # The reader has gone, as `head` does. Without this, Python fails again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except EngineError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return _INTERRUPTED


def _parse(words: list[str]) -> argparse.Namespace:
    if not words or words[0] not in COMMANDS:
        return build_parser().parse_args(words)
    # Only the command that is run gets imported.
    parser = command_parser(words[0])
    add_plugin_flags(parser, words)
    # Flags may stand between a command's prompts, but not be picked out of a program's own command line.
    if words[0] == "as-vllm":
        return parser.parse_args(words[1:])
    return parser.parse_intermixed_args(plain_words(parser, words[1:]))
