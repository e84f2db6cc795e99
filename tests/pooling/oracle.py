"""Run in an environment with sentence-transformers: saves tiny models with it, and writes what it makes of each."""

import json
import sys
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModelForCausalLM

from tests.pooling.checkpoints import PAIR_TEMPLATE, tiny_model


def base(folder, name, model_type, template=None, **settings):
    tiny_model(path := folder / f"{name}-base", model_type, **settings)
    if model_type == "qwen3":
        config = json.loads((path / "tokenizer_config.json").read_text())
        (path / "tokenizer_config.json").write_text(json.dumps(config | {"pad_token": "</s>"}))
        (path / "chat_template.jinja").unlink()
    if template:
        (path / "chat_template.jinja").write_text(template)
    return str(path)


def save_tiny_models(folder):
    torch.manual_seed(0)
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    pooling = Pooling(64, ("max", "weightedmean"), include_prompt=False)
    encoder = Transformer(base(folder, "dense", "xlm-roberta"), max_seq_length=50)
    SentenceTransformer(modules=[encoder, pooling, Dense(128, 20), Normalize()], **prompts).save(str(folder / "dense"))
    last = [Transformer(base(folder, "last", "qwen3")), Pooling(64, "lasttoken"), Normalize()]
    SentenceTransformer(modules=last, truncate_dim=64, **prompts).save(str(folder / "last"))
    CrossEncoder(base(folder, "head", "roberta", labels=1), activation_fn=torch.nn.Identity(), max_length=91).save(
        str(folder / "head")
    )
    path = base(folder, "logits", "qwen3", PAIR_TEMPLATE, auto=AutoModelForCausalLM)
    modules = [Transformer(path, transformer_task="text-generation"), LogitScore(90, 80)]
    CrossEncoder(modules=modules, **prompts).save(str(folder / "logits"))


def main(folder):
    save_tiny_models(folder)
    job = json.loads((folder / "job.json").read_text())
    texts, results = job["texts"], {}
    for name in job["embedders"]:
        results[name] = SentenceTransformer(name, device="cpu").encode(texts).tolist()
    for name in job["rerankers"]:
        results[name] = CrossEncoder(name, device="cpu").predict([(job["query"], text) for text in texts]).tolist()
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
