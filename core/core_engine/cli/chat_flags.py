"""The flags that say how conversations are written and replies are read."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from core_engine.chat.formats.description import named, names_of
from core_engine.chat.request import ChatSettings
from core_engine.cli.engine_flags import spellings
from core_engine.contracts.errors import ConfigError


def add_chat_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("chat")

    def flag(name: str, help: str, **options: Any) -> None:
        group.add_argument(*spellings(name), help=help, **options)

    flag("chat_template", "A Jinja file, or the template itself, in place of the model's.", metavar="TEMPLATE")
    flag("default_chat_template_kwargs", "The template's variables, unless a request sets them.", metavar="JSON")
    flag("tool_call_parser", _choices("calls"), metavar="NAME")
    flag("reasoning_parser", _choices("reasoning"), metavar="NAME")


def _choices(kind: str) -> str:
    return f"A file that describes a format, or one of {', '.join(names_of(kind))}. Default: chosen from the template."


def chat_settings(args: Namespace) -> ChatSettings:
    for kind, name in (("calls", args.tool_call_parser), ("reasoning", args.reasoning_parser)):
        if name is not None:
            named(kind, name)  # a slip is reported before the model loads
    return ChatSettings(
        chat_template=None if args.chat_template is None else _chat_template(args.chat_template),
        default_chat_template_kwargs=_variables(args.default_chat_template_kwargs or "{}"),
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
    )


def _variables(text: str) -> dict[str, Any]:
    needed = """--default-chat-template-kwargs needs a JSON object, such as '{"enable_thinking": false}'"""
    try:
        variables = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{needed}: {error}") from error
    if not isinstance(variables, dict):
        raise ConfigError(needed)
    return variables


def _chat_template(value: str) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        template = value if "{{" in value or "{%" in value else Path(value).read_text(encoding="utf-8-sig")
        render_jinja_template([], chat_template=template)  # with no conversation, it only compiles
    except (OSError, UnicodeError, TemplateSyntaxError) as error:
        raise ConfigError(f"--chat-template needs a Jinja template or a file that holds one: {error}") from error
    return template
