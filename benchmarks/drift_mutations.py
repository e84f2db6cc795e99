"""How many faults the drift check finds, when they are planted in the installed libraries that we call.

    python benchmarks/drift_mutations.py [--count 200] [--seed 0] [--stubs]

Each mutation takes a function that the core or a plugin calls, whatever the verdict on that call is now, and changes
the library's source in memory: one of the call's keywords is renamed, the function goes away under another name, or it
gets a required argument. The verdict on that very call is counted. The installed release counts as the
tested one, as in the records that we ship: `mismatched` needs no record, and `changed` does.
"""

import argparse
import ast
import gc
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from unittest.mock import patch

from core_engine.registry import discover
from core_engine.registry.drift.package import Package
from core_engine.registry.drift.record import Record
from core_engine.registry.drift.survey import Survey
from core_engine.registry.drift.uses import VERDICTS, Use
from core_engine.registry.source import module as source_module
from core_engine.registry.source.files import Finder, ModuleFile, installed_file, installed_modules, top_of
from core_engine.registry.source.names import Definition, Sources
from core_engine.registry.source.outline import Function, Outline
from core_engine.registry.source.signatures import constructor_of

FOUND = ("mismatched", "changed")

read, listed = cache(installed_file), cache(installed_modules)


@dataclass(frozen=True)
class Mutation:
    kind: str
    use: Use
    word: str
    finder: Finder


@cache
def surveyed(package: str) -> tuple[list[Use], Record]:
    survey = Survey(Package([package], read, listed), None)
    return survey.uses(survey.package.modules()), survey.tested


def mutations(*, stubs: bool) -> Iterator[Mutation]:
    """One of each kind for each function, and one for each of its keywords."""
    sources, seen = Sources(read), set()
    for package in sorted({"core_engine", *(plugin.package for plugin in discover().plugins)}):
        for use in surveyed(package)[0]:
            callee = sources.find(use.target) if use.kind == "call" and use.library != "core_engine" else None
            if isinstance(callee, Definition) and callee.module.is_stub == stubs:
                for mutation in _mutations_of(use, callee, sources):
                    if (key := (mutation.kind, callee.path, mutation.word)) not in seen:
                        seen.add(key)
                        yield mutation


def _mutations_of(use: Use, callee: Definition, sources: Sources) -> Iterator[Mutation]:
    name, call = callee.node.name, _call_at(use, callee.node.name)
    is_the_library_s = top_of(callee.module.name) == use.library  # and not a subclass of ours
    if (
        call and is_the_library_s and name not in (*callee.module.name.split("."), "__init__")
    ):  # or the module would be renamed with it
        yield Mutation("function moved", use, name, _renaming(use.library, name))
    function = constructor_of(sources, callee) if callee.is_class else callee
    if not isinstance(function, Definition) or not isinstance(function.node, Function):
        return

    def require(node: Function) -> None:
        node.args.kwonlyargs.append(ast.arg("newly_required"))
        node.args.kw_defaults.append(None)

    yield Mutation("required argument added", use, "", _editing(function, require))
    parameters = {arg.arg for arg in function.node.args.args + function.node.args.kwonlyargs}
    for keyword in sorted(parameters & {word.arg or "" for word in call.keywords} if call else ()):
        yield Mutation("keyword renamed", use, keyword, _editing(function, _renamer(keyword)))


def _call_at(use: Use, name: str) -> ast.Call | None:
    calls = (node for node in _nodes(use.file) if isinstance(node, ast.Call) and node.lineno == use.line)
    return next((call for call in calls if source_module.last_name(call.func) == name), None)


@cache
def _nodes(file: str) -> list[ast.AST]:
    with open(file, "rb") as source:
        return list(ast.walk(ast.parse(source.read())))


def _renamer(keyword: str) -> Callable[[Function], None]:
    def rename(function: Function) -> None:
        for node in ast.walk(function):
            if isinstance(node, ast.arg) and node.arg == keyword:
                node.arg += "_renamed"
            elif isinstance(node, ast.Name) and node.id == keyword:
                node.id += "_renamed"

    return rename


def _renaming(library: str, name: str) -> Finder:
    """Throughout the library, as its authors would."""
    word, pattern = name.encode(), re.compile(rf"\b{name}\b".encode())

    def renamed(text: bytes | None) -> bytes | None:
        return pattern.sub(word + b"_moved", text) if text and word in text else text

    def finder(module: str) -> ModuleFile | None:
        file = read(module)
        is_changed = file and top_of(module) == library
        return replace(file, source=renamed(file.source), stub=renamed(file.stub)) if file and is_changed else file

    return finder


def _editing(function: Definition, edit: Callable[[Function], None]) -> Finder:
    """With its overloads, and in its stub too."""

    def edited(text: bytes | None) -> bytes | None:
        tree = ast.parse(text or b"")
        owner = function.owner and function.owner.node.name
        classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == owner)
        pending: list[ast.AST] = [line for holder in (classes if owner else [tree]) for line in holder.body]
        for node in pending:  # it grows
            if isinstance(node, Function) and node.name == function.node.name:
                edit(node)
            elif isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
                pending += ast.iter_child_nodes(node)
        return text and ast.unparse(tree).encode()

    @cache
    def finder(module: str) -> ModuleFile | None:
        file = read(module)
        is_changed = file and module == function.module.name
        return replace(file, source=edited(file.source), stub=edited(file.stub)) if file and is_changed else file

    return finder


def verdict_on(mutation: Mutation) -> tuple[str, str]:
    """A name that is gone is reported where it is imported, or on the line that calls it."""
    use = mutation.use
    package = top_of(use.module)
    after = Survey(Package([package], mutation.finder, listed), surveyed(package)[1]).uses([use.module])
    if mutation.kind == "function moved":
        about = [one for one in after if one.target.endswith(mutation.word) and one.library != top_of(use.module)]
        after = [one for one in about if one.line == use.line or one.verdict in FOUND]
    else:
        after = [one for one in after if (one.kind, one.line, one.target) == ("call", use.line, use.target)]
    worst = max(after, key=lambda one: VERDICTS.index(one.verdict), default=None)
    return (worst.verdict, worst.message) if worst else ("unseen", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stubs", action="store_true", help="Mutate the stubs of compiled functions instead.")
    args = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    gc.disable()  # it would walk every parsed file again and again
    with patch.object(source_module, "Outline", cache(Outline)):  # a file that is not mutated is parsed once
        every = list(mutations(stubs=args.stubs))
        chosen = random.Random(args.seed).sample(every, min(args.count, len(every)))
        for number, mutation in enumerate(chosen, start=1):
            verdict, message = verdict_on(mutation)
            counts[mutation.kind, verdict] += 1
            if verdict not in FOUND:
                print(
                    f"{number} {verdict}: {mutation.kind}: {mutation.use.target} {mutation.word}: {message}", flush=True
                )
    print(f"{len(chosen)} of {len(every)} possible, in {', '.join(sorted({one.use.library for one in chosen}))}")
    for (kind, verdict), count in sorted(counts.items()):
        print(f"{count:4}  {kind}: {verdict}")


if __name__ == "__main__":
    main()
