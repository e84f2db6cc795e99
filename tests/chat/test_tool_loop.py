"""An agent's loop finds its earlier turns in the prefix cache."""

from os.path import commonprefix

import pytest
from core_engine import LLM, SamplingParams

from tests.chat.conversations import user
from tests.chat.replies import function, tokenizer_for
from tests.tiny import tiny_checkpoint

CITY = {"properties": {"city": {"enum": ["Oslo", "Rome"], "description": "."}}, "required": ["city"]}
TOOLS = [function("weather", CITY, description="Looks it up.")]
BLOCK = 16
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_value_heads": 4}
HYBRID |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


@pytest.mark.parametrize(
    ("template", "hybrid"), [("qwen3", False), ("mistral_medium_3_5", False), ("qwen3_5_think", True)]
)
def test_each_of_20_turns_computes_little_more_than_the_template_changed_or_added(
    templates, roomy_model, tmp_path, template, hybrid
):
    tokenizer_for(templates[template]).save_pretrained(tmp_path / "tokenizer")
    shape = {"vocab_size": 512, "max_position_embeddings": 8192, **HYBRID}
    model = tiny_checkpoint(tmp_path / "model", "qwen3_5_text", **shape) if hybrid else roomy_model
    messages, prompt, written = [user("Go.")], [], []
    params = SamplingParams(seed=0, max_tokens=300, thinking_token_budget=4)
    with LLM(model, tokenizer=str(tmp_path / "tokenizer"), block_size=BLOCK, kv_cache_memory_bytes=2**25) as llm:
        for number in range(20):
            [turn] = llm.chat(messages, params, False, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
            ids, [output] = turn.prompt_token_ids, turn.outputs
            assert len(commonprefix([ids, prompt])) >= len(prompt) - 4  # only the generation prompt may change
            # A state is kept at the ends of a prompt and of a reply, and not at every block between them.
            shared = len(commonprefix([ids, prompt if hybrid else prompt + written]))
            assert turn.num_cached_tokens >= shared - BLOCK * (1 + hybrid)
            [call] = output.message["tool_calls"]
            messages += [output.message, {"role": "tool", "tool_call_id": call["id"], "content": f"{number} degrees"}]
            prompt, written = ids, output.token_ids
