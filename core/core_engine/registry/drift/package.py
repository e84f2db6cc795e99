"""The code under examination, and the source of all that it may reach."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence

from core_engine.registry.drift.scopes import Tree
from core_engine.registry.source.files import Finder, Lister, is_within, top_of
from core_engine.registry.source.module import Module
from core_engine.registry.source.names import Sources

_TESTS = re.compile(r"\.(tests?|conftest|test_\w+|\w+_test|_tested_against)(\.|$)")


class Package:
    def __init__(self, roots: Sequence[str], finder: Finder, lister: Lister, *, is_built: bool = True) -> None:
        """`roots` are its own top-level packages. One that is not built lacks what its build compiles or writes."""
        self.roots, self.is_built = roots, is_built
        self.sources = Sources(finder, lister, whole=roots)
        self._trees: dict[Module, Tree] = {}
        self._texts: dict[str, dict[str, bytes]] = {}

    def owns(self, module: str) -> bool:
        return any(is_within(module, root) for root in self.roots)

    def is_standard(self, module: str) -> bool:
        return not self.owns(module) and not self.is_library(module)

    def is_library(self, module: str) -> bool:
        return not self.owns(module) and top_of(module) not in sys.stdlib_module_names

    def modules(self, roots: Iterable[str] | None = None) -> list[str]:
        """Without its tests, which make wrong calls on purpose, and its record of what they ran against."""
        return [name for root in roots or self.roots for name in self.sources.lister(root) if not _TESTS.search(name)]

    def tree(self, module: Module) -> Tree:
        if module not in self._trees:
            self._trees[module] = Tree(module)
        return self._trees[module]

    def search(self, word: str, pattern: str, libraries: Iterable[str] = ()) -> Iterator[str]:
        """The modules, its own and then these libraries', that hold `word` and in which `pattern` matches."""
        expression = re.compile(pattern.encode(), re.MULTILINE)
        for root in dict.fromkeys([*self.roots, *(top_of(name) for name in libraries if self.is_library(name))]):
            if root not in self._texts:
                files = ((name, self.sources.finder(name)) for name in self.modules([root]))
                self._texts[root] = {name: (file.source or b"") + (file.stub or b"") for name, file in files if file}
            for name, text in self._texts[root].items():
                if word.encode() in text and expression.search(text):
                    self.sources.file(name)
                    yield name

    def trees_with(self, word: str) -> Iterator[Tree]:
        for name in self.search(word, rf"\b{word}\b"):
            if isinstance(module := self.sources.module(name), Module):
                yield self.tree(module)
