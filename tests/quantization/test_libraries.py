"""`core-engine quantize` with the real libraries, and its output back in transformers or the library.

WRITER_PYTHON names an environment that has them. By default it is this one, and what it lacks is skipped.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.quantization.fixtures import assert_gives, small_llm
from tests.tiny import tiny_checkpoint

pytestmark = pytest.mark.slow

PYTHON = os.environ.get("WRITER_PYTHON", sys.executable)
PROMPT = list(range(5, 300, 20))
LOADERS = {
    "awq": "awq.AutoAWQForCausalLM.from_quantized(folder, fuse_layers=False, device_map='cpu').model",
    "gptqmodel": "gptqmodel.GPTQModel.load(folder, backend=gptqmodel.BACKEND.GPTQ_TORCH, device='cpu').model",
    "auto_gptq": "auto_gptq.AutoGPTQForCausalLM.from_quantized(folder, device='cpu', disable_exllamav2=True).model",
    "bitsandbytes": "transformers.AutoModelForCausalLM.from_pretrained(folder, device_map='cpu')",
}
LIBRARIES = {"awq": ["awq"], "gptq": ["gptqmodel", "auto_gptq"], "bitsandbytes": ["bitsandbytes"]}
LOAD_BACK = """
import json, pathlib, sys, torch, transformers, {library}
folder = sys.argv[1]
logits = {loader}(torch.tensor([{prompt}])).logits
pathlib.Path(folder, "logprobs.json").write_text(json.dumps(logits[0].float().log_softmax(-1).tolist()))
"""


def library_for(method):
    for library in LIBRARIES[method]:
        probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({library!r}))"
        if subprocess.run([PYTHON, "-c", probe]).returncode == 0:
            return library
    pytest.skip(f"{PYTHON} has no library for {method}")


@pytest.mark.parametrize(("method", "bits"), [("awq", 4), ("gptq", 4), ("bitsandbytes", 4), ("bitsandbytes", 8)])
def test_what_the_command_writes_is_near_the_dense_model_and_loads_in_the_library(method, bits, tmp_path):
    library = library_for(method)
    dense, out = tiny_checkpoint(tmp_path / "dense", dtype=torch.float16, tie_word_embeddings=True), tmp_path / "out"
    # transformers 4 does not know the name that transformers 5 gives this class.
    settings = json.loads((dense / "tokenizer_config.json").read_text())
    (dense / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    options = ["--method", method, "--bits", str(bits), "--out", out, "--python", PYTHON]
    subprocess.run([sys.executable, "-m", "core_engine", "quantize", dense, *options], check=True)

    script = LOAD_BACK.format(library=library, loader=LOADERS[library], prompt=PROMPT)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([PYTHON, "-c", script, out], check=True, cwd=tmp_path, env=offline)
    by_library = torch.tensor(json.loads((out / "logprobs.json").read_text()))
    with small_llm(out, dtype="float32") as llm:
        assert_gives(llm, prompt=torch.tensor(PROMPT), logprobs=by_library, tolerance=0.3)  # it computes in 16 bits

    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(dense).float()(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    assert (by_library - exact).std() < 0.5 * exact.std()
