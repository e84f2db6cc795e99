import json
from dataclasses import dataclass

import pytest
from core_engine.cli.main import main

from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=65536))


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def results(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def generate(long_model, tmp_path, capsys):
    """Runs `generate --input` on lines, or on the bytes of a file."""

    def run(lines, *flags, model=long_model):
        content = lines if isinstance(lines, bytes) else "".join(f"{json.dumps(line)}\n" for line in lines).encode()
        (file := tmp_path / "in.jsonl").write_bytes(content)
        capsys.readouterr()
        status = main(["generate", str(model), "--input", str(file), *map(str, flags)])
        return Run(status, *capsys.readouterr())

    return run
