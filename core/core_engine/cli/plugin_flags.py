"""A flag for each option that an installed plugin declares."""

from argparse import ArgumentParser
from collections.abc import Sequence

from core_engine.cli.engine_flags import spellings, taking


def add_plugin_flags(parser: ArgumentParser, words: Sequence[str]) -> None:
    """Only for help or an unknown flag: it runs every plugin's hooks, which `doctor` must otherwise survive."""
    taken = {flag for action in parser._actions for flag in action.option_strings}
    typed = {word.partition("=")[0] for word in words if word.startswith("--") or word == "-h"}
    if "--plugin-options" not in taken or typed <= taken - {"-h", "--help"}:
        return
    from core_engine.registry import discover
    from core_engine.registry.options import by_keyword

    group = parser.add_argument_group("plugins")
    options = {name: one for name, one in by_keyword(discover().plugins).items() if taken.isdisjoint(spellings(name))}
    for name, option in options.items():
        text = option.help + (f" Default: {option.default}." if option.default is not None else "")
        text += f" One of {', '.join(map(str, option.choices))}." if option.choices else ""
        group.add_argument(*spellings(name), dest=name, help=text.replace("%", "%%"), **taking(option.type))
    parser.set_defaults(plugin_flags=tuple(options))
