"""Published checkpoints, and tiny ones that sentence-transformers saved, against that library."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from core_engine import LLM

from benchmarks.embedding import mixed_texts
from tests.outside import environment_with

MINI, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How is an exception handled?"
TEXTS = [*mixed_texts(12), "", " Padded\tout \n", "Café 東京 🙂 ÀÉÎ", "a [SEP] b [PAD]", "far too long " * 300]


def test_minilm_finds_the_related_sentence_and_keeps_its_bits_in_a_batch():
    with LLM(MINI) as llm:
        assert llm.max_model_len == 256 and llm.engine.model.architecture == "bert"
        related, other = llm.score("A man is eating food.", ["Someone has a meal.", "The sky is blue."])
        assert related.outputs.score > 0.4 > 0.1 > other.outputs.score
        assert [one.outputs for one in llm.embed(TEXTS[:-1])] == [llm.embed(text)[0].outputs for text in TEXTS[:-1]]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("oracle"), sys.executable
    if not find_spec("sentence_transformers"):
        python = environment_with(folder / "venv", ["sentence-transformers>=6.3"]) / "bin/python"
    embedders = [MINI, E5, str(folder / "dense"), str(folder / "last")]
    rerankers = [MARCO, str(folder / "head"), str(folder / "logits")]
    job = {"query": QUERY, "texts": TEXTS, "embedders": embedders, "rerankers": rerankers}
    (folder / "job.json").write_text(json.dumps(job))
    subprocess.run([python, "-m", "tests.pooling.oracle", folder], cwd=Path(__file__).parents[2], check=True)
    return folder, json.loads((folder / "results.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINI, E5, MARCO, "dense", "last", "head", "logits"])
def test_it_agrees_with_sentence_transformers(oracle, name):
    folder, expected = oracle
    name = name if "/" in name else str(folder / name)
    with LLM(name, dtype="float32") as llm:
        if llm.engine.model.pooler.task == "embed":
            found = [one.outputs.embedding for one in llm.embed(TEXTS, truncate_prompt_tokens=-1)]
        else:
            found = [one.outputs.score for one in llm.score(QUERY, TEXTS, truncate_prompt_tokens=-1)]
    difference = (torch.tensor(found) - torch.tensor(expected[name])).abs()
    print(f"{name}: {difference.max():.1e}")
    assert difference.max() < 1e-4, difference.reshape(len(TEXTS), -1).amax(1)
