import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAME = "stand-in for a card (no GPU)"


def with_stand_in() -> dict[str, str]:
    """The variables under which a Python process, and each that it starts, finds the stand-in in torch."""
    paths = [Path(__file__).with_name("site"), ROOT, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PYTEST_PLUGINS": "tests.card.plugin",
        "CORE_ENGINE_SKIP_SELF_TEST": os.environ.get("CORE_ENGINE_SKIP_SELF_TEST", "1"),  # slow in the interpreter
    }
