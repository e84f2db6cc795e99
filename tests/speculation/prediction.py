"""Layers for multi-token prediction in plain PyTorch. transformers has none, and drops their tensors.

They follow section 2.2 of the DeepSeek-V3 report, around one of transformers' own decoder layers. As in the released
checkpoints, the embedding is the first half of the projection's input.
"""

import copy
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.model.harness import edit_tensors


class Prediction(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, config = model, copy.deepcopy(model.config)
        config.num_hidden_layers = 1
        for name, value in ("layer_types", ["full_attention"]), ("mlp_layer_types", ["sparse"]):
            if getattr(config, name, None):
                setattr(config, name, value)
        if hasattr(config, "first_k_dense_replace"):
            config.first_k_dense_replace = 0
        self.block = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        """Of which its one layer and its final norm are used."""
        width, norm = config.hidden_size, type(self.block.model.norm)
        self.embedding_norm, self.hidden_norm = (norm(width, eps=config.rms_norm_eps) for _ in range(2))
        self.projection = torch.nn.Linear(2 * width, width, bias=False)
        for part in (self.block, self.embedding_norm, self.hidden_norm, self.projection):
            for weight in part.parameters():
                noise = torch.randn_like(weight)
                weight.data = noise * width**-0.5 if weight.ndim > 1 else weight.data + 0.3 * noise

    @torch.no_grad()
    def forward(self, known, guesses):
        """The logits of each guess and of one more. The main model has computed all of `known` but the last."""
        hidden, logits = self.model.model(torch.tensor([known[:-1]])).last_hidden_state, []
        for count in range(len(guesses) + 1):
            embedded = self.model.model.embed_tokens(torch.tensor([[*known[1:], *guesses[:count]]]))
            joined = self.projection(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], -1))
            last = self.block.model(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            logits.append(self.model.lm_head(last)[0, 0])
            hidden = torch.cat([hidden, last], 1)
        return torch.stack(logits)

    def tensors(self):
        """As the family's checkpoints name them."""
        own = [
            self.embedding_norm.weight,
            self.hidden_norm.weight,
            self.projection.weight,
            self.block.model.norm.weight,
        ]
        if self.model.config.model_type.startswith("qwen"):
            layer, names = "mtp.layers.0", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        else:
            layer = f"model.layers.{self.model.config.num_hidden_layers}"
            names = [f"{layer}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        with tempfile.TemporaryDirectory() as folder:
            self.block.save_pretrained(folder)
            stored = load_file(Path(folder) / "model.safetensors")
        inside = {
            re.sub(r".*layers\.0", layer, name): one.clone() for name, one in stored.items() if "layers.0" in name
        }
        return inside | {f"{name}.weight": weight.data for name, weight in zip(names, own, strict=True)}


def with_prediction_layer(source, model, folder):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        prediction = Prediction(model)
    edit_tensors(shutil.copytree(source, folder), lambda tensors: tensors.update(prediction.tensors()))
    return prediction
