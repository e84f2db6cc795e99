from dataclasses import replace

import pytest
from core_engine import AsyncLLM
from core_engine.engine.structured.grammar import Grammar

from tests.server.serving import server_thread
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Long enough that a request which is not stopped is still running when a test looks."""
    return tiny_checkpoint(tmp_path_factory.mktemp("served"), max_position_embeddings=8192)


@pytest.fixture(scope="module")
def llm(tiny_folder):
    """Without guesses: a random model repeats itself, so they would end a long request too soon."""
    with AsyncLLM(tiny_folder, kv_cache_memory_bytes=2**24, prompt_lookup_tokens=0) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(llm):
    with server_thread(llm) as client:
        yield client


@pytest.fixture
def model_says(monkeypatch):
    """Stands in for a model trained to think and call tools: a grammar that the API cannot see dictates the reply."""

    def dictate(text=None, grammar=None):
        real, reply = AsyncLLM.prepare, {"grammar": grammar} if grammar else {"choice": [text]}

        def prepare(self, prompts, params, **options):
            return real(self, prompts, replace(params, structured_outputs=reply), **options)

        monkeypatch.setattr(AsyncLLM, "prepare", prepare)
        monkeypatch.setattr(Grammar, "ends_with", lambda *_: True, raising=False)  # a model may be stopped anywhere

    return dictate


@pytest.fixture
def prompts(llm, monkeypatch):
    """The text of each prompt that reaches the engine."""
    real, texts = AsyncLLM.prepare, []

    def prepare(self, prompts, params, **options):
        texts.extend(llm.get_tokenizer().decode(prompt["prompt_token_ids"]) for prompt in prompts)
        return real(self, prompts, params, **options)

    monkeypatch.setattr(AsyncLLM, "prepare", prepare)
    return texts
