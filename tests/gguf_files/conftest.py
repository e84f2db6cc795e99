import pytest

from tests.gguf_files.llama_cpp import sources


@pytest.fixture(scope="session")
def llama_cpp():
    return sources()
