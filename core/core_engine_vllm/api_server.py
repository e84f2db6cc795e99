"""`vllm serve`, `vllm run-batch` and their `python -m` forms: this engine's commands, with vLLM's arguments."""

import json
import sys
from argparse import SUPPRESS, Namespace
from typing import Any, NoReturn

from core_engine.cli.engine_flags import spellings, taking
from core_engine.cli.main import command_parser, run
from core_engine.cli.vllm_syntax import plain_words

from core_engine_vllm.defaults import DEFAULTS, SERVER_DEFAULTS, without_defaults
from core_engine_vllm.missing import lacks
from core_engine_vllm.old_names import OLD_FLAGS, current_options


def command() -> NoReturn:
    if sys.argv[1:2] not in (["serve"], ["run-batch"]):
        sys.exit(lacks(f"`{' '.join(['vllm', *sys.argv[1:2]])}`"))
    sys.exit(run(lambda: parse(sys.argv[2:], sys.argv[1])))


def serve() -> NoReturn:
    sys.exit(run(lambda: parse(sys.argv[1:])))


def run_batch() -> NoReturn:
    sys.exit(run(lambda: parse(sys.argv[1:], "run-batch")))


def parse(words: list[str], name: str = "serve") -> Namespace:
    parser = command_parser(name)
    parser.epilog = None  # it points to this command
    own = {action.dest for action in parser._actions}
    kinds = {name: type(default) for name, default in {**DEFAULTS, **SERVER_DEFAULTS}.items()} | OLD_FLAGS
    lacking = [name for name in kinds if name not in own]
    for name in lacking:
        parser.add_argument(*spellings(name), dest=name, help=SUPPRESS, **_taking(kinds[name]))
    args = parser.parse_intermixed_args(plain_words(parser, words))
    given = {name: vars(args).pop(name) for name in [*lacking, "distributed_executor_backend"]}
    try:
        current = current_options(without_defaults(given, SERVER_DEFAULTS))
    except ValueError as error:
        parser.error(str(error))
    args.distributed_executor_backend = current.get("distributed_executor_backend")
    if "convert" in current:
        args.runner, args.convert = current["runner"], current["convert"]
    return args


def _taking(kind: type) -> dict[str, Any]:
    if kind is list:
        return {"type": lambda text: json.loads(text) if text.startswith("[") else [text]}
    return taking(float if kind is int else kind)
