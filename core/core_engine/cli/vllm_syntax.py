"""What vLLM's command lines have beyond argparse: `--config FILE`, `--flag.key value` and `--disable-x`."""

import json
import os
import re
from argparse import Action, ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from core_engine.spelling import nearest

_DOTTED = re.compile(r"(--[\w-]+)\.([\w.-]+)(?:=(.*))?", re.DOTALL)
_VARIABLE = re.compile(r"\$\{\w+(:?[-?].*)?\}")


def plain_words(parser: ArgumentParser, words: list[str]) -> list[str]:
    """The same command line for argparse. The file's flags come first, so that those typed beside it win."""
    flags = parser._option_string_actions
    if "--config" not in flags:
        return words
    end = words.index("--") if "--" in words else len(words)
    finder = type(parser)(parser.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", action="append", default=[])
    files = finder.parse_known_args(words[:end])[0].config
    # The flag itself ends the file's last list, which would take the model for one more item.
    stored = [word for file in files for word in (*_read(parser, file), f"--config={file}")]
    return [*_without_dots(parser, [*stored, *(_negated(word, flags) for word in words[:end])]), *words[end:]]


def _negated(word: str, flags: dict[str, Action]) -> str:
    other = re.sub("^--disable(?=[-_])", "--no-enable", word)
    return other if word not in flags and other in flags else word


def _without_dots(parser: ArgumentParser, words: list[str]) -> Iterator[str]:
    """Each `--flag.key value` becomes the flag with its whole object so far."""
    objects: dict[Action, Any] = {}
    flags, rest = parser._option_string_actions, iter(words)
    previous = ""
    for word in rest:
        if (dotted := _DOTTED.fullmatch(word)) and dotted[1] in flags:
            if (text := next(rest, None) if dotted[3] is None else dotted[3]) is None:
                parser.error(f"{word} needs a value")
            *parents, key = dotted[2].split(".")
            place = objects.setdefault(flags[dotted[1]], {})
            for parent in parents:
                if not isinstance(place.get(parent), dict):
                    place[parent] = {}
                place = place[parent]
            place[key] = _value(text)
            word = f"{dotted[1]}={json.dumps(objects[flags[dotted[1]]])}"
        else:
            is_value = previous in flags and not word.startswith("-")
            flag, _, text = (previous, "", word) if is_value else word.partition("=")
            if flag in flags and isinstance(whole := _value(text), dict):
                objects[flags[flag]] = whole
        yield (previous := word)


def _value(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _read(parser: ArgumentParser, file: str) -> Iterator[str]:
    import yaml

    try:
        content = Path(file).expanduser().read_bytes()
        # As typed too, since YAML would make a number of a key such as 0123.
        settings, typed = yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader)
        if not isinstance(settings, dict):
            raise ValueError("it must map flags to values, such as `max-model-len: 32k`")
        for name, value in settings.items():
            yield from _words(parser, str(name), value, typed.get(name, value))
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        parser.error(f"cannot use --config {file}: {error}")


def _words(parser: ArgumentParser, name: str, value: Any, typed: Any) -> list[str]:
    flags = parser._option_string_actions
    flag = _negated(f"--{name.replace('_', '-')}", flags)
    action = flags.get(flag.partition(".")[0])
    if action is None or flag in ("--config", "--help"):
        meant = None if action else nearest(flag, flags)
        why = (
            f"; did you mean {meant.lstrip('-')}?" if meant else "" if action else ", which this command does not take"
        )
        raise ValueError(f"it cannot set {name!r}{why}")
    typed = (
        [_as_a_shell_would(name, one) for one in typed] if isinstance(typed, list) else _as_a_shell_would(name, typed)
    )
    if flag.endswith("-key") and not typed:  # a template's unset variable must not leave the server open
        raise ValueError(f"{name} is empty; give a key, or leave the line out")
    if value is None:
        return []
    if flag == "--model":
        parser.set_defaults(stored_model=str(typed))
        return []
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, not {typed!r:.60}")
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        return [flag] if value else [opposite] * (opposite in flags)
    if isinstance(value, dict) or "." in flag:
        return [f"{flag}={json.dumps(value, default=str)}"]
    if not isinstance(value, list):
        return [f"{flag}={typed}"]
    if action.nargs in ("+", "*"):
        return [flag, *map(str, typed)] if value else []
    if len(value) > 1 and type(action).__name__ != "_AppendAction":
        raise ValueError(f"{name} takes one value, not a list")
    return [f"{flag}={item}" for item in typed]


def _as_a_shell_would(name: str, typed: Any) -> Any:
    """A home folder is expanded. A variable is refused, since as text it would be an API key that anyone can guess."""
    if not isinstance(typed, str):
        return typed
    if _VARIABLE.fullmatch(typed):
        raise ValueError(f"{name} is {typed:.60}, and variables are not expanded; write the value, or type the flag")
    return os.path.expanduser(typed) if typed.startswith("~/") else typed
