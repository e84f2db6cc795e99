"""Signatures read from source, with Python itself as the oracle wherever it can be."""

import ast
import inspect
import pkgutil
from importlib import import_module
from textwrap import dedent

import pytest
from core_engine.plugin import LibraryCall
from core_engine.registry.libraries import compare_calls
from core_engine.registry.parameters import Parameters
from core_engine.registry.source.files import installed_file
from core_engine.registry.source.names import Sources
from core_engine.registry.source.outline import Outline
from core_engine.registry.source.signatures import parameters_of

WRAPS = """
import functools
def logged(f=None, *, level=0):
    def decorate(g):
        @functools.wraps(g)
        def wrapper(*args, **kwargs):
            repr(kwargs)
            return g(*args, **kwargs)
        return wrapper
    return decorate(f) if f else decorate
"""

# Each defines `f`, which takes the keyword `a` and no keyword `z`.
FOLLOWED = {
    "logged by helpers": (
        "def g(a): pass\ndef show(them):\n    for k, v in them.items(): print(k, v)\n"
        "def log(level, given):\n    if level or given: show(given)\n"
        "def f(**kwargs):\n    log(0, kwargs)\n    g(**kwargs)"
    ),
    "plain": "def f(a): pass",
    "overloaded": "from typing import overload\n@overload\ndef f(z): ...\ndef f(a): pass",
    "re-exported": "from .inner import g as f",
    "starred": "from acme.inner import *\nf = g",
    "by its module": "from . import inner\nf = inner.g",
    "with a fallback": "try:\n    from .inner import g as f\nexcept ImportError:\n    f = None",
    "forwarded": "from .inner import g\ndef f(*args, **kwargs): return g(*args, **kwargs)",
    "forwarded twice": "def h(b, a): pass\ndef g(**k): h(1, **k)\ndef f(**k): g(**k)",
    "taken out": "def g(): pass\ndef f(**k):\n    k.pop('a', None)\n    g(**k)",
    "put in": "def g(a, b): pass\ndef f(**k):\n    k.setdefault('b', 1)\n    g(**k)",
    "decorated": WRAPS + "@logged\ndef f(a): pass",
    "decorated with options": WRAPS + "@logged(level=1)\ndef f(a): pass",
    "narrowed by a decorator": "def only(g):\n    def w(a): g(a)\n    return w\n@only\ndef f(a, z=1): pass",
    "fed by a decorator": "def feed(g):\n    def w(**k): g(1, **k)\n    return w\n@feed\ndef f(context, a): pass",
    "a class": "class f:\n    def __init__(self, a): pass",
    "a subclass": """
        class B:
            def __init__(self, a): pass
        class f(B):
            def __init__(self, **k): super().__init__(**k)
    """,
    "filtered on another path": """
        def g(a): pass
        def f(**k):
            if not k:
                k = {}
                return None
            g(**k)
    """,
    "a classmethod": """
        class B:
            @classmethod
            def m(cls, **k): cls.n(**k)
            @staticmethod
            def n(a): pass
        f = B.m
    """,
    "a dataclass": """
        from dataclasses import dataclass, field
        @dataclass
        class B:
            a: int
        @dataclass
        class f(B):
            b: list = field(default_factory=list)
            z: int = field(default=0, init=False)
    """,
}

UNVERIFIED = {
    "swallowed": "def f(**kwargs): pass",
    "swallowed further on": "def g(**k): pass\ndef f(**k): g(**k)",
    "forwarded to what cannot be read": "def f(**k): dict(**k)",
    "forwarded two ways": "def g(a): pass\ndef h(z): pass\ndef f(**k): g(**k) if k else h(**k)",
    "filtered first": "def g(a): pass\ndef f(**k):\n    k = {}\n    g(**k)",
    "forwarded in a circle": "def f(**k): f(**k)",
    "swallowed by a decorator": "def d(g):\n    def w(**k): g(1)\n    return w\n@d\ndef f(a): pass",
    "chosen at run time": "import sys\nif sys.argv:\n    def f(a): pass\nelse:\n    def f(z): pass",
    "lazy": "def __getattr__(name): pass",
    "compiled": "from ._native import f",
    "made by a metaclass": "class M(type): pass\nclass f(metaclass=M): pass",
    "an alias of itself": "f = f",
    "its own base": "class f(f): pass",
    "not Python": "def f(:",
    "renamed by a helper": (
        "def g(a): pass\ndef old(given):\n    for k in OLD: given[OLD[k]] = given.pop(k)\n"
        "def f(**kwargs):\n    old(kwargs)\n    g(**kwargs)"
    ),
    "copied by a helper": (
        "def g(a): pass\ndef old(given): return {OLD.get(k, k): v for k, v in given.items()}\n"
        "def f(**kwargs):\n    kwargs = old(kwargs)\n    g(**kwargs)"
    ),
}


def verdict(*keywords, target="acme:f", positional=0):
    return compare_calls([LibraryCall(target, keywords, positional)], Sources(installed_file))[0].verdict


@pytest.mark.parametrize("source", FOLLOWED.values(), ids=FOLLOWED)
def test_source_tells_what_a_real_call_would_do(site, source):
    site.acme(source, files={"acme/inner.py": "def g(a): pass"})
    assert (verdict("a"), verdict("a", "z")) == ("verified", "mismatched")
    f = import_module("acme").f
    f(a=1)
    with pytest.raises(TypeError):
        f(a=1, z=1)


@pytest.mark.parametrize("source", UNVERIFIED.values(), ids=UNVERIFIED)
def test_what_source_cannot_tell_is_unverified(site, source):
    site.acme(source)
    assert verdict("a") == "unverified"


def test_a_method_s_forwarding_is_followed_as_flashinfer_writes_it(site):
    site.acme("""
        class Wrapper:
            def plan(
                self,
                indptr,
                *deprecated,
                **kwargs,
            ) -> None:
                if not deprecated:
                    return self._plan(indptr, **kwargs)
                merged = merge(deprecated, kwargs)
                return self._plan(indptr, **merged)

            def _plan(self, indptr, page_size, kv_data_type=None):
                pass
    """)
    plan = {"target": "acme:Wrapper.plan", "positional": 1}
    assert verdict("indptr", "page_size", "kv_data_type", **plan) == "verified"
    assert verdict("indptr", "page_size", "data_type", **plan) == "mismatched"
    assert verdict("indptr", **plan) == "mismatched"


@pytest.mark.parametrize("target", ["acme:g", "acme.gone:f", "acme:C.gone"])
def test_a_target_that_was_removed_is_a_mismatch(site, target):
    site.acme("class C: pass")
    assert verdict(target=target) == "mismatched"


@pytest.mark.parametrize("module", ["argparse", "tarfile", "packaging.specifiers", "pluggy", "httpx"])
def test_real_libraries_read_as_python_reads_them(module):
    sources, compared = Sources(installed_file), 0
    for name, cls in inspect.getmembers(import_module(module), inspect.isclass):
        for method, _ in inspect.getmembers(cls, inspect.isfunction):
            target = f"{module}:{name}.{method}"
            live, read = Parameters.of(pkgutil.resolve_name(target)), parameters_of(sources, sources.find(target))
            if read and not live.more_keywords and method != "__new__":  # Enum replaces it
                assert read == live, target
                compared += 1
    assert compared > 20


TRICKY = '''
TEMPLATE = """
def ghost(a):
    pass
"""
def quotes(a):
    x = '"""'  # and \'\'\' here
    return """
def second_ghost():
"""
def short(): pass
class Kept:
    def method(self):
        y = (
    1)
# a comment in the margin
        return y
def last(b):
    pass
'''


@pytest.mark.parametrize("text", [TRICKY, TRICKY.partition("class Kept")[0] + "def last(b):\n    pass\n"])
def test_setting_bodies_aside_loses_and_invents_no_definition(text):
    def definitions(statements):
        return [(s.name, definitions(s.body)) for s in statements if isinstance(s, ast.FunctionDef | ast.ClassDef)]

    assert definitions(Outline(text).statements) == definitions(ast.parse(text).body)


def test_a_file_with_a_byte_order_mark_and_crlf_reads_like_a_clean_one(site):
    site.acme("")
    source = dedent(FOLLOWED["put in"]).replace("\n", "\r\n")
    (site.folder / "acme/__init__.py").write_bytes(source.encode("utf-8-sig"))
    assert (verdict("a"), verdict("z")) == ("verified", "mismatched")
