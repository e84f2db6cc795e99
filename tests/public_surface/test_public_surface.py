import warnings
from abc import ABC, abstractmethod
from dataclasses import field, make_dataclass

import pytest

from tests.public_surface.changes import FEATURES, REGENERATE, breaking, committed
from tests.public_surface.surface import current, describe


def test_nothing_that_callers_or_plugins_rely_on_has_changed():
    old, new = committed(), current()
    if messages := breaking(old, new):
        pytest.fail("\n".join([*messages, f"If nothing released has these, run: {REGENERATE}"]), pytrace=False)
    if added := sorted(new.keys() - old.keys()):
        warnings.warn(f"not yet in the snapshot ({REGENERATE}): {', '.join(added)}", stacklevel=1)


def contract(**members):
    usual = {"run": abstractmethod(lambda self, *, query: None), "close": lambda self: None}
    members = {name: member for name, member in (usual | members).items() if member}
    return dict(describe("Backend", type("Backend", (ABC,), members)))


def record(*fields):
    return dict(describe("Spec", make_dataclass("Spec", [("device", str), *fields])))


def function(f):
    return dict(describe("generate", f))


SINKS = contract(run=abstractmethod(lambda self, *, query, sinks=None: None))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (contract(), contract(reset=abstractmethod(lambda self: None)), "implementers: Backend.reset is a new method"),
        (contract(), contract(close=abstractmethod(lambda self: None)), "implementers: Backend.close lost its body"),
        (contract(), contract(close=lambda self, *, force: None), "implementers: Backend.close(force) is a new arg"),
        (contract(), SINKS, "implementers: Backend.run(sinks) is a new argument"),
        (contract(), contract(close=None), "callers and implementers: Backend.close was removed"),
        (contract(), contract(close=classmethod(lambda cls: None)), "changed from method to classmethod"),
        (record(("window", int)), record(), "callers: Spec.window was removed"),
        (record(), record(("window", int)), "callers: Spec(window) is new and required"),
        (function(lambda a, b=1: 0), function(lambda a, b=2: 0), "the default of generate(b) changed from 1 to 2"),
        (function(lambda a, b=1: 0), function(lambda a, b: 0), "generate(b) became required"),
        (function(lambda a, b=1: 0), function(lambda a, c=1, b=1: 0), "the position of generate(b) changed"),
        ({"f(x)": {"choices": ["a", "b"]}}, {"f(x)": {"choices": ["a"]}}, "f(x) no longer takes b"),
        ({"E": {"bases": ["ValueError"]}}, {"E": {}}, "E is no longer caught as ValueError"),
    ],
)
def test_a_breaking_change_is_named_with_whom_it_breaks(old, new, message):
    assert message in "\n".join(breaking(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (contract(), contract(reset=lambda self, *, everything: None)),
        (contract(), SINKS | {f"{FEATURES}SINKS": {"value": "sinks"}}),
        (record(), record(("window", int, field(default=0)))),
        (function(lambda a: 0), function(lambda a=0, *, b=1: 0)),
        ({}, contract()),
    ],
)
def test_an_optional_addition_breaks_nobody(old, new):
    assert breaking(old, new) == []


@pytest.mark.parametrize(
    "key", ["core_engine.LLM(tokenizer_mode)", "core-engine serve(--port)", "POST /v1/completions(prompt)"]
)
def test_the_snapshot_covers_aliases_flags_and_routes(key):
    old = committed()
    assert breaking(old, {name: old[name] for name in old if name != key}) == [f"breaks callers: {key} was removed"]
