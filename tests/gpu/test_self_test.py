import pytest
from core_engine import LLM
from core_engine.runner.self_tests.bench import Bench

from tests.gpu.test_generation import HEADS_OF_64, TRITON
from tests.self_tests.conftest import self_tested  # noqa: F401
from tests.tiny import tiny_checkpoint


@pytest.mark.usefixtures("card", "self_tested")
def test_the_built_in_backends_pass_their_self_test(tmp_path, monkeypatch):
    """Named, they would be refused for a failure."""
    passed, run = [], Bench.run
    monkeypatch.setattr(Bench, "run", lambda self: passed.append(run(self)))
    limits = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 20, "num_gpu_blocks_override": 16}
    with LLM(tiny_checkpoint(tmp_path / "model", "mixtral", **HEADS_OF_64), device="cuda", **TRITON, **limits):
        assert passed
