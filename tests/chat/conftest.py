import hashlib
import subprocess
import sys
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import pytest

from tests.gguf_files.llama_cpp import sources
from tests.tiny import tiny_checkpoint

RELEASE = "trl==1.20.0"
WHEEL = "trl-1.20.0-py3-none-any.whl"
SHA256 = "c9ea686d4376dde9b3d69794d6e587831aa7df471316d52fd09c6ae5720c6f81"


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """With ids to spare for any tokenizer of these tests, and room for the longest templates."""
    return str(tiny_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=512, max_position_embeddings=8192))


@pytest.fixture(scope="session")
def templates(pytestconfig, tmp_path_factory):
    """By name, those in TRL's wheel."""
    folder = pytestconfig.cache.mkdir("trl") if hasattr(pytestconfig, "cache") else tmp_path_factory.mktemp("trl")
    if not (wheel := folder / WHEEL).exists():
        with TemporaryDirectory(dir=folder) as scratch:  # so that a parallel run never sees half a file
            subprocess.run([sys.executable, "-m", "pip", "download", "--no-deps", "-qd", scratch, RELEASE], check=True)
            (folder / scratch / WHEEL).replace(wheel)
    assert hashlib.sha256(wheel.read_bytes()).hexdigest() == SHA256
    with ZipFile(wheel) as archive:
        paths = [path for path in archive.namelist() if path.endswith(".jinja")]
        return {path.rpartition("/")[2].removesuffix(".jinja"): archive.read(path).decode() for path in paths}


@pytest.fixture(scope="session")
def all_templates(templates):
    """With those in llama.cpp's source."""
    paths = (sources() / "models" / "templates").glob("*.jinja")
    return templates | {path.stem: path.read_text() for path in paths}
