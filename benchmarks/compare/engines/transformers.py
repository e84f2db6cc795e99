"""transformers' `generate`, in bf16 where the processor multiplies bf16; elsewhere float32 is faster."""

import os

import torch
from transformers import AutoModelForCausalLM

from benchmarks.compare.engines import Generate, Tokens


def load(path: str) -> Generate:
    native_bf16 = torch.cpu._is_avx512_bf16_supported() and "ONEDNN_MAX_CPU_ISA" not in os.environ
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16 if native_bf16 else torch.float32)
    model.generation_config.eos_token_id = None

    def generate(prompts: Tokens, new_tokens: int) -> Tokens:
        ids = torch.tensor(prompts)
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)
        return list(tokens[:, ids.shape[1] :].tolist())

    return generate
