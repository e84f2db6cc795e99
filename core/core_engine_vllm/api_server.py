"""`vllm serve` and `python -m vllm.entrypoints.openai.api_server`: `core-engine serve`, with their arguments."""

import json
import sys
from argparse import ArgumentParser
from typing import NoReturn

from core_engine.cli.engine_flags import spellings, taking
from core_engine.cli.main import main

from core_engine_vllm.defaults import DEFAULTS, SERVER_DEFAULTS, without_defaults
from core_engine_vllm.missing import lacks
from core_engine_vllm.old_names import OLD_FLAGS, current_options

_SERVERS_OWN = ("enable_log_requests", "reasoning_parser", "shutdown_timeout")


def command() -> NoReturn:
    if sys.argv[1:2] != ["serve"]:
        sys.exit(lacks(f"`{' '.join(['vllm', *sys.argv[1:2]])}`"))
    del sys.argv[1]
    serve()


def serve() -> NoReturn:
    parser = ArgumentParser("core-engine serve", add_help=False, allow_abbrev=False)
    lacking = {name: type(default) for name, default in {**DEFAULTS, **SERVER_DEFAULTS}.items()}
    for name, kind in (lacking | OLD_FLAGS | {"distributed_executor_backend": str}).items():
        if name not in _SERVERS_OWN:
            options = {"type": json.loads} if kind is list else taking(float if kind is int else kind)
            parser.add_argument(*spellings(name), dest=name, **options)
    old, others = parser.parse_known_args()
    try:
        current = current_options(without_defaults(vars(old), SERVER_DEFAULTS))
    except ValueError as error:
        parser.error(str(error))
    sys.exit(main(["serve", *(f"--{name}={value}" for name, value in current.items()), *others]))
