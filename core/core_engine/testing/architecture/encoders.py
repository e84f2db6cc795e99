"""The case for a model type that generates nothing: a tiny classifier's logits, against transformers'."""

import random
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from core_engine.config.pooling import PoolingParams
from core_engine.engine.llm import LLM
from core_engine.testing.architecture.checkpoints import tiny_config, write_checkpoint
from core_engine.testing.architecture.comparison import TOLERANCE, prompts, write_tokenizer
from core_engine.trials.failures import require

_LABELS = 64  # enough to show all of the first token's state


def is_encoder(model_type: str) -> bool:
    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def agrees(model_type: str, settings: dict[str, Any], folder: Path, **options: Any) -> None:
    """`options` are engine arguments."""
    config = tiny_config(CONFIG_MAPPING[model_type](), {model_type: {"is_decoder": False, **settings}})
    config.num_labels = _LABELS
    model, rng = write_checkpoint(config, folder, AutoModelForSequenceClassification), random.Random(0)
    inputs = [{"prompt_token_ids": ids} for ids in prompts()]
    if (types := getattr(config, "type_vocab_size", 1)) > 1:
        for one in inputs:
            one["token_type_ids"] = rng.choices(range(types), k=len(one["prompt_token_ids"]))
    with LLM(folder, tokenizer=write_tokenizer(folder), dtype="float32", kv_cache_memory_bytes=2**26, **options) as llm:
        results = llm.classify(inputs, pooling_params=PoolingParams(use_activation=False), use_tqdm=False)
    for one, result in zip(inputs, results, strict=True):
        tensors = {name.replace("prompt_token", "input"): torch.tensor([ids]) for name, ids in one.items()}
        with torch.no_grad():
            error = (model(**tensors).logits[0] - torch.tensor(result.outputs.probs)).abs().max()
        require(bool(error <= TOLERANCE), f"a classifier's logits differ from transformers' by {error:.1e}")
