"""Uses that nobody declared. Python is the oracle: each program is also run, against both releases."""

import sys
from importlib import import_module
from textwrap import dedent

import pytest
from core_engine.registry.drift.distributions import Environment
from core_engine.registry.drift.examination import Subject, examine

LIBRARY = """
__version__ = "{version}"
def plan(a=0{kv}): pass
def make() -> "Wrapper": return Wrapper()
def outer(**kwargs): return middle(**kwargs)
def middle(b=0, **kwargs): return plan(**kwargs)
class Wrapper:
    def __init__(self{kv}): pass
    def __enter__(self) -> "Wrapper": return self
    def __exit__(self, *error): pass
    def plan(self{kv}): pass
    def step(self): self.hook({hook})
    def hook(self, {hook}): pass
"""
OLD = LIBRARY.format(version="1", kv=", kv=0", hook="") + "def gone(): pass\nLIMIT = 1"
NEW = LIBRARY.format(version="2", kv="", hook="extra=1")

FAULTS = {
    "a call": "def run(): acme.plan(kv=1)  # here",
    "too many arguments": "def run(): acme.plan(0, 1)  # here",
    "an import": "def run():\n    from acme import gone  # here",
    "an attribute": "def run(): return acme.LIMIT  # here",
    "an alias": "from acme import plan as p\nq = p\ndef run(): q(kv=1)  # here",
    "another module's import": "from .other import plan\ndef run(): plan(kv=1)  # here",
    "a constructor": "def run(): acme.Wrapper(kv=1)  # here",
    "a local": "def run():\n    w = acme.Wrapper()\n    w.plan(kv=1)  # here",
    "a result": "def run(): acme.make().plan(kv=1)  # here",
    "a parameter": "def use(w: acme.Wrapper): w.plan(kv=1)  # here\ndef run(): use(acme.Wrapper())",
    "a context": "def run():\n    with acme.Wrapper() as w: w.plan(kv=1)  # here",
    "a lambda": "def run(): (lambda: acme.plan(kv=1))()  # here",
    "a partial": "from functools import partial\np = partial(acme.plan, kv=1)  # here\ndef run(): list(map(p, [0]))",
    "an attribute of self": """
        class B:
            def __init__(self): self.w = acme.Wrapper()
            def go(self): self.w.plan(kv=1)  # here
        def run(): B().go()
    """,
    "super": """
        class B(acme.Wrapper):
            def __init__(self): super().__init__(kv=1)  # here
        def run(): B()
    """,
    "an inherited method": "class B(acme.Wrapper): pass\ndef run(): B().plan(kv=1)  # here",
    "an override": "class B(acme.Wrapper):\n    def hook(self): pass  # here\ndef run(): B().step()",
    "a dictionary": "def run():\n    d = {'kv': 1}\n    acme.plan(**d)  # here",
    "a key that is added": "def run():\n    d = dict(a=1)\n    d['kv'] = 1\n    acme.plan(**d)  # here",
    "an update": "def run():\n    d = {}\n    d.update(kv=1)\n    acme.plan(**{**d, 'a': 1})  # here",
    "a function's dictionary": "def made(): return {'kv': 1}\ndef run(): acme.plan(**made())  # here",
    "a dictionary of self, through two levels": """
        class B:
            def __init__(self): self.d = {"b": 1}
            def go(self):
                self.d["kv"] = 1
                acme.outer(**self.d)  # here
        def run(): B().go()
    """,
    "a library that is only known to be there": """
        def is_acme_available(): return True
        def run():
            if is_acme_available(): acme.plan(kv=1)  # here
    """,
    "a test that only uses an optional module": """
        try: import acme as optional
        except ImportError: optional = None
        def run():
            if not optional.plan(): acme.plan(kv=1)  # here
    """,
    "a try for another error": "def run():\n    try: acme.plan(kv=1)  # here\n    except KeyError: pass",
}

NO_FAULTS = {
    "a version test": "def run():\n    if acme.__version__ < '2': acme.plan(kv=1)",
    "a flag": "BEFORE = acme.__version__ < '2'\ndef run():\n    if BEFORE: acme.plan(kv=1)",
    "an early return": "def run():\n    if acme.__version__ >= '2': return\n    acme.plan(kv=1)",
    "hasattr": "def run():\n    if hasattr(acme, 'gone'): acme.gone()",
    "try": "def run():\n    try: acme.plan(kv=1)\n    except TypeError: acme.plan()",
    "another import": "try: from acme import gone\nexcept ImportError: from acme import plan as gone\nrun = gone",
    "a guarded caller": "def old(): acme.gone()\ndef run():\n    if hasattr(acme, 'gone'): old()",
    "a guarded key": "def run():\n    d = {}\n    if acme.__version__ < '2': d['kv'] = 1\n    acme.plan(**d)",
    "a key that is removed": "def run():\n    d = {'kv': 1}\n    d.pop('kv')\n    acme.plan(**d)",
    "a name that is bound again": "def run():\n    plan = acme.plan\n    plan = dict\n    plan(kv=1)",
    "a parameter that hides it": "from acme import plan\ndef run(plan=dict): plan(kv=1)",
    "only for type checkers": "import typing\nif typing.TYPE_CHECKING: from acme import gone\ndef run(): pass",
    "a patch": "acme.gone = print\ndef run(): acme.gone()",
    "its own override": "class B(acme.Wrapper):\n    def plan(self, kv): pass\ndef run(): B().plan(kv=1)",
}


def survey(site, library, program):
    site.acme(library)
    main = f"import acme\n{dedent(program)}"
    site.write({"demo_user/__init__.py": "", "demo_user/main.py": main, "demo_user/other.py": "from acme import plan"})
    return examine(Subject(distribution="demo-user", version="1", packages=["demo_user"]), Environment())


def faults(uses):
    return [use for use in uses if use.verdict == "mismatched"]


def run():
    for name in [name for name in sys.modules if name.startswith(("demo_user", "acme"))]:
        del sys.modules[name]
    import_module("demo_user.main").run()


@pytest.mark.parametrize("program", FAULTS.values(), ids=FAULTS)
def test_a_use_that_an_upgrade_breaks_is_found_on_its_line(site, program):
    assert faults(survey(site, OLD, program)) == []
    run()
    [fault] = faults(survey(site, NEW, program))
    with pytest.raises((TypeError, AttributeError, ImportError)):
        run()
    assert (site.folder / fault.file).read_text().splitlines()[fault.line - 1].endswith("# here")
    assert fault.library == "acme"


@pytest.mark.parametrize("program", NO_FAULTS.values(), ids=NO_FAULTS)
def test_a_use_that_survives_the_upgrade_is_no_fault(site, program):
    assert faults(survey(site, NEW, program)) == []
    run()


@pytest.mark.parametrize(
    ("library", "program"),
    [
        ("def plan(**kwargs): pass", "acme.plan(kv=1)"),
        ("plan = eval('lambda: 0')", "acme.plan(kv=1)"),
        ("def __getattr__(name): pass", "acme.plan(kv=1)"),
        ("from elsewhere import wrap\n@wrap\ndef plan(kv): pass", "acme.plan(kv=1)"),
        ("def plan(kv=0): pass", "def run(given): acme.plan(**given)"),
        ("class A:\n    def __init__(self): pass\nsetattr(A, '__init__', lambda self, kv: None)", "acme.A(kv=1)"),
        ("def plan(): pass", "try: acme.plan(kv=1)\nexcept TypeError: pass"),
    ],
)
def test_what_source_cannot_settle_is_unverified(site, library, program):
    calls = [use for use in survey(site, library, program) if use.kind == "call"]
    assert [call.verdict for call in calls] == ["unverified"]


def test_a_stub_s_overloads_and_imports_raise_no_alarm(site):
    stub = "from . import inner\n@overload\ndef parse(a): ...\n@overload\ndef parse(a, b): ..."
    site.write({"acme/_C.so": "", "acme/_C/__init__.pyi": f"from typing import overload\n{stub}"})
    library = "from . import _C\ndef to(*args, **kwargs): _C.parse(*args, **kwargs)"
    uses = survey(site, library + "\ndef plan(): pass", "from acme._C import inner\nacme.to(1)")
    assert faults(uses) == []
    assert [use.verdict for use in uses if use.kind == "call"] == ["unverified"]


def test_a_call_that_fits_is_verified(site):
    calls = [use for use in survey(site, OLD, "acme.outer(b=1, kv=1)") if use.kind == "call"]
    assert [(call.target, call.verdict) for call in calls] == [("acme:outer", "verified")]


def test_a_key_is_traced_to_the_line_that_writes_it(site):
    [fault] = faults(survey(site, NEW, FAULTS["a key that is added"]))
    assert fault.message == "plan() has no keyword 'kv', which line 4 of main.py gives it"
