"""Adapters that PEFT itself makes and saves, and the logprobs that it gives with them."""

import warnings

import torch
from core_engine import LoRARequest, SamplingParams
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

PROMPT = [2 + 7 * position % 250 for position in range(37)]
SMALL = {"dtype": "float32", "max_model_len": 128, "num_gpu_blocks_override": 64}


def adapter(base, folder, seed=0, **settings):
    """A request for a new random adapter, and PEFT's logprobs of PROMPT with it."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config).eval()
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.08)
        model.save_pretrained(folder)
        return LoRARequest(folder.name, 1, folder), logprobs_of(model)


def logprobs_of(model):
    ids = torch.tensor([PROMPT])
    with torch.no_grad():
        return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


def scored(llm, *requests):
    """PROMPT's logprobs under each request's adapter, from one batch."""
    prompts, params = [{"prompt_token_ids": PROMPT}] * len(requests), SamplingParams(max_tokens=1, prompt_logprobs=0)
    return [
        [entry[token].logprob for token, entry in zip(PROMPT[1:], result.prompt_logprobs[1:], strict=True)]
        for result in llm.generate(prompts, params, False, lora_request=list(requests))
    ]


def answered(llm, *requests, **settings):
    """Tokens, their logprob and the number of cached tokens, for each."""
    params = SamplingParams(**{"temperature": 0, "max_tokens": 8, "logprobs": 0, "ignore_eos": True} | settings)
    results = llm.generate([{"prompt_token_ids": PROMPT}] * len(requests), params, False, lora_request=list(requests))
    return [(one.outputs[0].token_ids, one.outputs[0].cumulative_logprob, one.num_cached_tokens) for one in results]
