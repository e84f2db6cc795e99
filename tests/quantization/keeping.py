"""Puts a checkpoint among the committed ones, with the log-probabilities that it must give."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.tiny import VOCAB_SIZE

ROOT = Path(__file__).absolute().parents[2]
CHECKPOINTS = ROOT / "tests" / "quantization" / "checkpoints"


def keep(name, folder, model):
    """`model` is transformers', in float32, with the weights that the format's own library dequantized."""
    prompt = torch.randint(2, VOCAB_SIZE, (12,))
    with torch.no_grad():
        logprobs = model(prompt[None]).logits[0].log_softmax(-1)
    shutil.rmtree(CHECKPOINTS / name, ignore_errors=True)
    (CHECKPOINTS / name).mkdir(parents=True)
    for file in (*folder.glob("*.safetensors"), folder / "config.json", *folder.glob("*quant*_config.json")):
        shutil.copyfile(file, CHECKPOINTS / name / file.name)
    save_file({"prompt": prompt, "logprobs": logprobs}, CHECKPOINTS / f"{name}.safetensors")
