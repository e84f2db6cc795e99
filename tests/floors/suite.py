"""A short suite on the lowest versions. Arguments go to pytest."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.floors.environment import ROOT, activated, over_this_one

# What leans most on the libraries. Whole files, so that their new tests join in.
TESTS = [
    "tests/floors/check_installation.py",
    "tests/engine/test_grammar.py",
    "tests/engine/test_llm.py",
    "tests/engine/test_schemas.py",
    "tests/engine/test_text.py",
    "tests/engine/test_tokenizer.py",
    "tests/gguf_files/test_use.py",
    "tests/images/test_families.py",
    "tests/model/test_fallback.py",
    "tests/cpu/test_recording.py",
    "tests/zoo",
    "tests/model/test_architectures.py::test_tiny_awkward_models_match_transformers",
    "tests/model/test_description.py",
    "tests/model/test_hub.py",
    "tests/quantization/test_checkpoints.py",
    "tests/server/test_chat.py",
    "tests/server/test_completions.py",
    "tests/server/test_messages.py",
    "tests/server/test_openai_sdk.py",
    "tests/server/test_refusals.py",
    "tests/server/test_responses.py",
    "plugins/engine-ray/tests/test_private_ray.py",
]


def run(python: Path, pins: dict[str, str], arguments: Sequence[str] = ()) -> int:
    environment = activated(python) | {"FLOORS": json.dumps(pins), "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    return subprocess.run([python, "-m", "pytest", *TESTS, *arguments], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    with TemporaryDirectory(prefix="floors") as folder:
        sys.exit(run(*over_this_one(Path(folder)), sys.argv[1:]))
