import pytest
from core_engine import LLM

from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), max_position_embeddings=4096)


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=8)


@pytest.fixture(scope="session")
def llm(llama):
    with LLM(llama, max_model_len=256) as engine:
        yield engine
