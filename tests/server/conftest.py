import pytest
from core_engine import AsyncLLM

from tests.server.serving import server_thread
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Long enough that a request which is not stopped is still running when a test looks."""
    return tiny_checkpoint(tmp_path_factory.mktemp("served"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with AsyncLLM(tiny_folder, kv_cache_memory_bytes=2**24) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with server_thread(llm) as client:
        yield client
