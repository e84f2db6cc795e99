"""A file's tokenizer, and the logprobs of a prompt's own tokens from the engine and from transformers."""

import torch
from core_engine import LLM, SamplingParams
from core_engine.registry import discover
from core_engine.registry.loaders import choose_loader, open_loader


def tokenizer_of(path):
    registry = discover()
    return open_loader(registry, *choose_loader(registry, str(path), with_weights=False)).tokenizer(options={})


def engine_logprobs(llm, tokens):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [result] = llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False)
    return torch.tensor(
        [entry[token].logprob for token, entry in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)]
    )


def started(model, **options):
    return LLM(str(model), **{"dtype": "float32", "max_model_len": 64, "kv_cache_memory_bytes": 1 << 24} | options)


def file_logprobs(model, tokens, **options):
    with started(model, **options) as llm:
        return engine_logprobs(llm, tokens)


def model_logprobs(model, tokens):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
