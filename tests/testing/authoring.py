"""What a plugin's author does, for the tests of the kit, the templates and the guide."""

import re
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import pytest
from core_engine.registry import discover
from core_engine.testing.cases import run_cases
from core_engine.testing.kit import check_subject
from core_engine.testing.scaffold import render_plugin
from core_engine.testing.subject import Subject


def pip_install(target, *folders):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", target, *folders], check=True)


def blocks(guide, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)


def install_guide(guide, folder):
    """Its files, each named in its first line, go into `source`, and are installed in `site`."""
    for block in blocks(guide, "python|toml"):
        path = folder / "source" / block.splitlines()[0].removeprefix("# ")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block)
    pip_install(folder / "site", folder / "source")
    return folder


@contextmanager
def on_path(folder):
    """As if what `folder` holds were installed, in this process and the ones it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            yield
        finally:
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
                    del sys.modules[name]


def edited(text, *edits):
    for old, new in edits:
        assert old in text, f"nothing to replace: {old!r}"
        text = text.replace(old, new)
    return text


def template(kind, *edits):
    """The descriptor and the class that `new-plugin KIND demo` writes, after replacing text in the class's file."""
    files, module = render_plugin(kind, "demo"), ModuleType(__name__)
    exec(files[f"engine_demo_{kind}/__init__.py"], vars(module))
    exec(edited(files[f"engine_demo_{kind}/{kind}.py"], *edits), vars(module))
    return getattr(module, f"core_engine_{kind}")()[0], getattr(module, f"Demo{kind.title()}")


def run_kit(kind, descriptor, implementation, *, match="", dtype="float32", **options):
    subject = Subject(
        registry=discover(), descriptor=descriptor, implementation=implementation, dtypes=(dtype,), **options
    )
    return check_subject(kind, subject, match=match)


def first_failure(kind, *edits):
    """Of the edited template, without the time that the cases after it would take."""
    descriptor, implementation = template(kind, *edits)
    subject = Subject(registry=discover(), descriptor=descriptor, implementation=implementation, dtypes=("float32",))
    cases = import_module(f"core_engine.testing.{kind}").cases(subject)
    return next(result for result in run_cases(cases) if result.status == "failed")
