"""The signatures that a package was tested against, and what has changed in them without breaking a call."""

import ast
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.util import decode_source

from core_engine.registry.drift.arguments import Arguments
from core_engine.registry.drift.fit import Fit
from core_engine.registry.drift.uses import Use
from core_engine.registry.parameters import Parameters
from core_engine.registry.source.files import top_of
from core_engine.registry.source.names import Sources

MODULE = "_tested_against"
"""A module, so that it ships with any build backend. It is read, never imported."""

_HEADER = '''"""The library signatures that this package was tested against, from `core-engine drift --record`."""

# mypy: ignore-errors
# ruff: noqa
# fmt: off
'''


@dataclass(frozen=True)
class Tested:
    library: str
    release: str = ""
    function: str = ""
    """What a call reached. Once its site has been edited to call another, the rest no longer applies."""
    positional: list[str] = field(default_factory=list)
    keywords: list[str] = field(default_factory=list)
    """Those that the call passes, and that the function named."""
    defaults: dict[str, str] = field(default_factory=dict)
    """Of the parameters that the call leaves out, if they are literals."""
    suspect: bool = False
    """The call seemed not to fit, and ran."""

    @staticmethod
    def of(library: str, function: str, fit: Fit, arguments: Arguments) -> "Tested":
        parameters = fit.parameters or Parameters()
        passed = parameters.keywords if arguments.more_keywords else {*arguments.keywords, *arguments.possible}
        left_out = parameters.after(
            len(parameters.positional) if arguments.more_positional else arguments.positional, passed
        )
        names = {*left_out.positional, *left_out.keywords} - {*passed}
        defaults = {name: text for name, text in parameters.defaults.items() if name in names and _literal(text)}
        defaults = {} if parameters.presumed else defaults  # numpy's headers only stand in for compiled functions
        named = sorted(parameters.keywords.intersection(arguments.keywords))
        return Tested(library, "", function, list(parameters.positional), named, defaults, bool(fit.suspicions))

    def joining(self, earlier: "Tested") -> "Tested":
        """For calls that share a site."""
        if earlier.function != self.function:
            return self if self.function else earlier
        keywords = sorted({*earlier.keywords, *self.keywords})
        return replace(
            self, keywords=keywords, defaults=earlier.defaults | self.defaults, suspect=earlier.suspect or self.suspect
        )

    def shifts(self, now: Parameters, positional: int) -> list[str]:
        """A parameter that is merely renamed still gets its argument."""
        pairs = enumerate(zip(self.positional[:positional], now.positional, strict=False), start=1)
        return [
            f"takes {new!r} as positional argument {number}, where {self.release} took {old!r}"
            for number, (old, new) in pairs
            if old != new and (old in now.positional or old in now.keywords or new in self.positional)
        ][:1]

    def absence(self, name: str) -> str:
        return f"{name} was in {self.release}, and is no longer in the source"

    def changes(self, now: "Tested", fit: Fit, arguments: Arguments) -> list[str]:
        """What source cannot prove still counts for something, if the tested source showed nothing of the kind."""
        if fit.suspicions and not self.suspect:
            return [f"{suspicion}, unlike in {self.release}" for suspicion in fit.suspicions]
        lost = [word for word in self.keywords if word in arguments.keywords and word not in now.keywords]
        return [f"does not name {word!r}, which {self.release} did" for word in lost if fit.parameters] + [
            f"has the default {name}={now.defaults[name]}, where {self.release} had {old}"
            for name, old in self.defaults.items()
            if name in now.defaults and _literal(old) != _literal(now.defaults[name])
        ]


Record = Mapping[str, Tested]
"""By call site, which is named by its function and its callee's spelling so that it survives other edits."""


def read_record(sources: Sources, packages: Iterable[str]) -> tuple[Record, list[Use]]:
    """With a fault for each file that is damaged. It stops nothing, as the package runs without its record."""
    record: dict[str, Tested] = {}
    faults = []
    for package in packages:
        if (file := sources.file(module := f"{package}.{MODULE}")) and file.source:
            try:
                entries = ast.literal_eval(decode_source(file.source).partition("SIGNATURES =")[2].strip())
                record |= {site: Tested(**entry) for site, entry in entries.items()}
            except (SyntaxError, ValueError, TypeError, AttributeError):
                message = "its record of tested signatures is damaged; run `core-engine drift --record` again"
                place = {"module": module, "file": file.path, "library": top_of(package), "target": f"{module}:"}
                faults.append(Use(kind="import", line=1, verdict="changed", message=message, **place))
    return record, faults


def record_text(record: Record) -> str:
    entries = {site: {key: value for key, value in asdict(record[site]).items() if value} for site in sorted(record)}
    lines = (f"    {site!r}: {entry!r},\n" for site, entry in entries.items())
    return f"{_HEADER}SIGNATURES = {{\n{''.join(lines)}}}\n"


def _literal(text: str) -> tuple[object] | None:
    with suppress(SyntaxError, ValueError):
        return None if text == "..." else (ast.literal_eval(text),)
    return None
