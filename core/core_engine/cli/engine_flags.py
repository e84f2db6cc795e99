"""A flag for every engine argument, and for vLLM's that change nothing here."""

import json
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from dataclasses import fields
from decimal import Decimal
from typing import Any

from core_engine.config.aliases import ALIASES
from core_engine.config.args import EngineArgs, value_type

_SHORT_FLAGS = {
    "quantization": ["-q"],
    "tensor_parallel_size": ["-tp"],
    "data_parallel_size": ["-dp"],
    "pipeline_parallel_size": ["-pp"],
    "enable_expert_parallel": ["-ep"],
    "compilation_config": ["-cc"],
    "speculative_config": ["-sc"],
}


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))


def engine_flags() -> dict[str, dict[str, Any]]:
    """What `add_argument` takes for each argument but the model."""
    flags = {}
    for argument in fields(EngineArgs):
        if argument.name == "model":
            continue
        kind, text = value_type(argument), argument.metadata["help"]
        if argument.default is not None and kind is not bool:
            text += f" Default: {argument.default}."
        if choices := argument.metadata["choices"]:
            text += f" One of {', '.join(map(str, choices))}."
        flags[argument.name] = {"help": text, **taking(kind)}
    flags["max_model_len"]["type"] = lambda text: -1 if text.lower() in ("auto", "-1") else size(text)
    flags["max_num_batched_tokens"]["type"] = flags["kv_cache_memory_bytes"]["type"] = size
    return flags | {name: {"help": SUPPRESS, **taking(alias.flag_type)} for name, alias in ALIASES["LLM"].items()}


def add_engine_arguments(parser: ArgumentParser, model_required: bool = True) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face name or a folder")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same, as vLLM writes it")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags, which those typed here override")
    parser.set_defaults(model_required=model_required, stored_model=None, usage_error=parser.error)
    group = parser.add_argument_group("engine")
    for name, options in engine_flags().items():
        group.add_argument(*spellings(name), *_SHORT_FLAGS.get(name, ()), dest=name, **options)


def model_named(args: Namespace) -> str | None:
    if args.model and args.model_flag:
        args.usage_error("give the model once, either as MODEL or with --model")
    model: str | None = args.model or args.model_flag or args.stored_model
    if args.model_required and not model:
        args.usage_error("MODEL is required")
    return model


def engine_options(args: Namespace) -> dict[str, Any]:
    """The keywords that were given, for `LLM`."""
    given = {name: getattr(args, name) for name in engine_flags() if getattr(args, name) is not None}
    given |= {name: value for name in getattr(args, "plugin_flags", ()) if (value := getattr(args, name)) is not None}
    return given | {"model": model_named(args)}


def taking(kind: type) -> dict[str, Any]:
    if kind is bool:
        return {"action": BooleanOptionalAction}
    if kind is dict:
        return {"type": json_object, "metavar": "JSON"}
    if kind is list:
        return {"nargs": "+", "metavar": "NAME"}
    return {"type": kind, "metavar": "NAME" if kind is str else "N"}


def size(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+(?=[kmgt]))?)([kmgtKMGT]?)", text.strip().replace("_", ""))):
        raise ArgumentTypeError(f"{text!r:.60} is no size; write 32768, 32K (times 1,024) or 25.6k (times 1,000)")
    base: int = 1024 if found[2].isupper() else 1000
    return int(Decimal(found[1]) * base ** " kmgt".index(found[2].lower()))


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{text!r:.60} is not JSON: {error}") from None
    raise ArgumentTypeError(f"""{text!r:.60} is no JSON object, such as '{{"name": 1}}'""")
