"""`python -m vllm.entrypoints.openai.api_server`: `core-engine serve`, with this program's arguments."""

import sys
from argparse import ArgumentParser
from typing import NoReturn

from core_engine.cli.engine_flags import spellings, taking
from core_engine.cli.main import main

from core_engine_vllm.old_names import OLD_FLAGS, current_options


def serve() -> NoReturn:
    parser = ArgumentParser("core-engine serve", add_help=False, allow_abbrev=False)
    for name, kind in (OLD_FLAGS | {"distributed_executor_backend": str}).items():
        parser.add_argument(*spellings(name), dest=name, **taking(kind))
    old, others = parser.parse_known_args()
    try:
        current = [f"--{name}={value}" for name, value in current_options(vars(old)).items() if value is not None]
    except ValueError as error:
        parser.error(str(error))
    sys.exit(main(["serve", *current, *others]))
