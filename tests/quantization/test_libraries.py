"""`core-engine quantize` with the real libraries, and its output back in transformers or the library.

WRITER_PYTHON names an environment that has them. By default it is this one, and what it lacks is skipped.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from core_engine.quantize.lending import lend
from core_engine.registry import discover
from transformers import AutoModelForCausalLM

from tests.quantization.fixtures import assert_gives, small_llm
from tests.tiny import tiny_checkpoint

pytestmark = pytest.mark.slow

PYTHON = os.environ.get("WRITER_PYTHON", sys.executable)
PROMPT = list(range(5, 300, 20))
LOADERS = {
    "awq": "awq.AutoAWQForCausalLM.from_quantized(folder, fuse_layers=False, device_map={'': 'cpu'}).model",
    "gptqmodel": "gptqmodel.GPTQModel.load(folder, backend=gptqmodel.BACKEND.GPTQ_TORCH, device='cpu').model",
    "auto_gptq": "auto_gptq.AutoGPTQForCausalLM.from_quantized(folder, device='cpu', disable_exllamav2=True).model",
    "bitsandbytes": "transformers.AutoModelForCausalLM.from_pretrained(folder, device_map='cpu')",
}
LIBRARIES = {"awq": ["awq"], "gptq": ["gptqmodel", "auto_gptq"], "bitsandbytes": ["bitsandbytes"]}
LOAD_BACK = """
import json, pathlib, sys, torch, transformers, {library}
folder = sys.argv[1]
if "awq" in sys.modules:  # on a CPU it wants an extension of Intel's or triton, though it has a path in plain torch
    awq.models.base.get_best_device = lambda: "other"
    awq.modules.linear.gemm.TRITON_AVAILABLE = False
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
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "GPTQMODEL_CPU_WORKERS": "2"}
    subprocess.run([PYTHON, "-c", script, out], check=True, cwd=tmp_path, env=offline)
    by_library = torch.tensor(json.loads((out / "logprobs.json").read_text()))
    with small_llm(out, dtype="float32") as llm:
        assert_gives(llm, prompt=torch.tensor(PROMPT), logprobs=by_library, tolerance=0.3)  # it computes in 16 bits

    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(dense).float()(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    assert (by_library - exact).std() < 0.7 * exact.std()  # unrelated weights give 1.4


def test_the_quick_search_for_clipping_ranges_finds_what_autoawqs_own_does(tmp_path):
    library_for("awq")
    script = """
import torch
from engine_awq.writer import quantizer_class
torch.manual_seed(0)
weight, inputs, found = torch.randn(128, 96), torch.randn(2, 100, 96) * torch.rand(96), []
for on_cpu in (False, True):
    quantizer = object.__new__(quantizer_class(on_cpu=on_cpu))
    quantizer.group_size, quantizer.zero_point, quantizer.w_bit = 32, True, 4
    found.append(quantizer._compute_best_clip(weight, inputs))
print((found[0] == found[1]).float().mean().item())
"""
    lend(discover().find("quantization", "awq"), tmp_path / "lent")
    agreement = subprocess.check_output([PYTHON, "-c", script], env=os.environ | {"PYTHONPATH": str(tmp_path / "lent")})
    assert float(agreement) > 0.99
