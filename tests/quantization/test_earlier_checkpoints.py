"""What `core-engine quantize` wrote at commit 3e91285, with the log-probabilities that the engine gave then."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.quantization.fixtures import assert_gives, small_llm
from tests.tiny import tiny_tokenizer

EARLIER = Path(__file__).with_name("earlier")


@pytest.mark.parametrize("method", ["awq", "bitsandbytes", "gptq"])
def test_it_still_gives_the_same_logits(method, tmp_path):
    pytest.importorskip(f"engine_{method}")
    folder = shutil.copytree(EARLIER / method, tmp_path / method)
    tiny_tokenizer().save_pretrained(folder)
    with small_llm(folder, dtype="float32") as llm:
        assert_gives(llm, **load_file(EARLIER / f"{method}.safetensors"), tolerance=1e-4)
