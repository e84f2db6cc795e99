import pytest

from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """With ids to spare for any tokenizer of these tests, and room for the longest templates."""
    return str(tiny_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=512, max_position_embeddings=8192))
