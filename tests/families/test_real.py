"""Published checkpoints of families other than Llama."""

import pytest
import torch
from core_engine import LLM, SamplingParams
from transformers import AutoModelForCausalLM

DENSE, EXPERTS = "ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize("name", [DENSE, pytest.param(EXPERTS, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_granite_chats_by_default_and_agrees_with_transformers(name):
    with LLM(name) as llm:
        assert llm.engine.model.architecture == "granite"
        params = llm.get_default_sampling_params()
        params.seed, params.max_tokens = 0, 40
        assert "Paris" in llm.chat(QUESTION, params)[0].outputs[0].text
    with LLM(name, dtype="float32", max_model_len=256, max_num_batched_tokens=20) as llm:
        [result] = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=8, logprobs=0, prompt_logprobs=0))
    tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    found = torch.tensor([row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)])
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        expected = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    torch.testing.assert_close(found, expected[range(len(rows)), tokens[1:]], atol=1e-3, rtol=0)
