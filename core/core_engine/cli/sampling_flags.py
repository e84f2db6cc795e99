"""The sampling flags of `generate` and `chat`."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from core_engine.cli.engine_flags import spellings
from core_engine.config.sampling import SamplingParams, checked


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        example = """'{"choice": ["yes", "no"]}', or from a file "$(cat FILE)\""""
        raise ArgumentTypeError(f"{text!r:.60} is not JSON; give the JSON itself, such as {example}") from None


_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "The most new tokens."},
    "min_tokens": {"type": int, "help": "Do not stop before this many."},
    "temperature": {"type": float, "help": "0 is greedy. Default: the checkpoint's, or 1."},
    "top_p": {"type": float, "help": "Sample from the likeliest tokens that add up to this probability."},
    "top_k": {"type": int, "help": "Sample from this many of the likeliest tokens."},
    "min_p": {"type": float, "help": "Drop tokens less likely than this share of the likeliest."},
    "presence_penalty": {"type": float, "help": "Taken off the logit of every token already generated."},
    "frequency_penalty": {"type": float, "help": "The same, for each time that it was."},
    "repetition_penalty": {"type": float, "help": "Above 1 discourages tokens of the prompt and the output."},
    "stop": {"action": "append", "metavar": "TEXT", "help": "Stop at this text. May be repeated."},
    "ignore_eos": {"action": "store_true", "default": None, "help": "Go on past the end-of-text token."},
    "thinking_token_budget": {"type": int, "help": "In a chat, close the reasoning after this many tokens."},
    "structured_outputs": {"type": _json, "metavar": "JSON", "help": 'Such as {"choice": ["yes", "no"]}.'},
}


def add_sampling_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name, options in _FLAGS.items():
        group.add_argument(
            *spellings(name), **(options | {"metavar": "N"} if options.get("type") in (int, float) else options)
        )


def sampling_options(args: Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in _FLAGS if getattr(args, name) is not None}
    unlimited: dict[str, Any] = {"max_tokens": None, **given}
    checked(SamplingParams(**unlimited), sys.maxsize)  # before the model loads; no flag depends on its vocabulary
    return given
