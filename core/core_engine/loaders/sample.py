"""A tiny random Llama in transformers' layout, less its weight files."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from core_engine.contracts.loader import LoaderSample

_SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT = "A naïve sample."


def write_sample(folder: Path) -> LoaderSample:
    config = AutoConfig.for_model("llama", **_SIZES, num_attention_heads=4, max_position_embeddings=64)
    config.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        tensors = dict(AutoModelForCausalLM.from_config(config).state_dict())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    token_ids = {_TEXT: backend.encode(_TEXT).ids}
    return LoaderSample(name=folder.name, path=folder, settings=_SIZES, tensors=tensors, token_ids=token_ids)
