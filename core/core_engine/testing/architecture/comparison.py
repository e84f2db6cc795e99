"""A checkpoint's logprobs from the whole engine, in float32, against transformers'."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from core_engine.config.sampling import SamplingParams
from core_engine.engine.llm import LLM
from core_engine.testing.architecture.sizes import SPECIAL, VOCAB

PROMPT_LENGTHS, NEW_TOKENS, CHUNK = (83, 29), 12, 37  # the prompts share steps, and both outgrow the window
TOLERANCE = 2e-3


@dataclass(frozen=True, kw_only=True)
class Comparison:
    architecture: str
    """The plugin that ran."""
    errors: tuple[Tensor, ...]
    """For each prompt, by position: how far off the logprob of the next token is."""

    @property
    def error(self) -> float:
        return max(float(errors.max()) for errors in self.errors)

    @property
    def matches(self) -> bool:
        return self.error <= TOLERANCE

    def __str__(self) -> str:
        prompt = max(float(errors[:-NEW_TOKENS].max()) for errors in self.errors)
        decode = max(float(errors[-NEW_TOKENS:].max()) for errors in self.errors)
        first = [int((errors > TOLERANCE).nonzero()[0]) for errors in self.errors if errors.max() > TOLERANCE]
        return f"{prompt:.1e} in prompts and {decode:.1e} in decoding" + (
            f", from position {min(first)}" if first else ""
        )


def prompts() -> list[list[int]]:
    rng = random.Random(0)
    return [[rng.randrange(SPECIAL, VOCAB) for _ in range(length)] for length in PROMPT_LENGTHS]


def reference_logprobs(model: Any, tokens: list[int]) -> Tensor:
    """Of all the tokens but the first."""
    with torch.no_grad():
        logprobs: Tensor = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    return logprobs[range(len(tokens) - 1), tokens[1:]]


def require_reference(model: Any) -> None:
    """Some models can be built, but cannot run on text alone or with random weights."""
    if not reference_logprobs(model, prompts()[0]).isfinite().all():
        raise ValueError("transformers' own logprobs are not finite")


def write_tokenizer(folder: Path) -> str:
    words = Tokenizer(WordLevel({f"t{token}": token for token in range(VOCAB)}, unk_token="t0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "tokenizer")
    return str(folder / "tokenizer")


def compare(model: Any, folder: Path, **options: Any) -> Comparison:
    """`model` is what transformers loaded from `folder`. `options` are engine arguments."""
    params = SamplingParams(
        seed=0,
        max_tokens=NEW_TOKENS,
        ignore_eos=True,
        logprobs=1,
        prompt_logprobs=1,
        logit_bias=dict.fromkeys(range(SPECIAL), -100),
    )
    with LLM(
        folder,
        tokenizer=write_tokenizer(folder),
        dtype="float32",
        generation_config="vllm",
        max_model_len=128,
        max_num_batched_tokens=CHUNK,
        max_num_seqs=8,
        kv_cache_memory_bytes=2**26,
        **options,
    ) as llm:
        results: list[Any] = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts()], params, False)
        architecture = llm.engine.model.architecture
    errors = []
    for result in results:
        [output] = result.outputs
        tokens, rows = [*result.prompt_token_ids, *output.token_ids], [*result.prompt_logprobs[1:], *output.logprobs]
        found = torch.tensor([row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)])
        errors.append((found - reference_logprobs(model, tokens)).abs().nan_to_num(torch.inf))
    return Comparison(architecture=architecture, errors=tuple(errors))
