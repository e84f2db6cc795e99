"""A real template writes an assistant's turn. Recited under the grammar, it is read back as the same turn."""

import re
from os.path import commonprefix

import pytest

from tests.chat.conversations import user
from tests.chat.replies import Follower, tokenizer_for

TEXT = {"type": "string", "description": "Text."}
NOTE = {
    "title": TEXT,
    "body": TEXT,
    "zip": TEXT,
    "count": {"type": "integer", "description": "A count."},
    "ratio": {"type": "number", "description": "A ratio."},
    "urgent": {"type": "boolean", "description": "A flag."},
    "tags": {"type": "array", "items": TEXT, "description": "Tags."},
    "place": {
        "type": "object",
        "description": "A place.",
        "properties": {"name": TEXT, "at": {"type": "array", "items": {"type": "number"}, "description": "Where."}},
    },
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Writes a note.",
            "parameters": {"type": "object", "properties": NOTE, "required": ["title"]},
        },
    }
    for name in ("note", "note_again")
]
CALLS = [
    ("note_again", {"body": "  if a < b: {\n\tprint(\"é 👋\", '\\n')\n}], x=1)\n", "title": "true", "zip": "75001"}),
    (
        "note",
        {
            "title": "",
            "count": -3,
            "ratio": 0.25,
            "urgent": False,
            "tags": ["a, b", "}"],
            "place": {"name": "x: y", "at": [1, 2.5]},
        },
    ),
]
REASONING, WORDS = "Two notes, as 1 < 2.\nSo be it.", "I will write [both]."
TURN_END = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|end_of_text|endoftext|call|return|role_end|tool_response)\|?>|<turn\|>|</s>|<.end.of.sentence.>"
    r"|<seed:eos>|\[e~\[|</assistant>"
)

# By format: the templates, and what they write of a turn: reasoning, text, and one call or both.
PASSING = {
    "hermes": {
        **dict.fromkeys(["qwen3", "qwen3_thinking_2507", "Bielik-11B-v3.0-Instruct"], "RT2"),
        **dict.fromkeys(["qwen2_5", "qwen3_vl", "Qwen-QwQ-32B", "HuggingFaceTB-SmolLM3-3B"], "T2"),
        **dict.fromkeys(["ibm-granite-granite-4.0", "ibm-granite-granite-4.1"], "T2"),
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "2",
    },
    "qwen3_coder": {
        **dict.fromkeys(["qwen3_5_think", "qwen3_6", "qwen3_8", "nemotron_3_nano", "StepFun3.5-Flash", "LFM3"], "RT2"),
        **dict.fromkeys(["qwen3_coder", "qwen3_coder_next"], "T2"),
    },
    "glm45": dict.fromkeys(["glm4_7", "glm4moe", "glm5", "glm5_3", "laguna", "inclusionai-ling-3.0-flash"], "RT2"),
    "llama3_json": dict.fromkeys(["llama3_1", "llama3_2", "meta-llama-Llama-3.3-70B-Instruct"], "1"),
    "mistral": {
        **dict.fromkeys(["mistral_medium_3_5", "mistral_large_4"], "RT2"),
        **dict.fromkeys(["mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"], "2"),
        **dict.fromkeys(["mistralai-Ministral-3-14B-Reasoning-2512", "unsloth-mistral-Devstral-Small-2507"], "T2"),
    },
    "gemma4": dict.fromkeys(["gemma4", "google-gemma-4-31B-it"], "RT2"),
    "openai": dict.fromkeys(["gptoss", "openai-gpt-oss-120b"], "R1"),
    "deepseek_v3": {"deepseekv3": "T2", "deepseekv3_v3": "T2"},
    "deepseek_v31": {"deepseek-ai-DeepSeek-V3.1": "T2"},
    "deepseek_v32": {"deepseek-ai-DeepSeek-V3.2": "RT2"},
    "deepseek_v4": {"deepseek-ai-DeepSeek-V4": "RT2"},
    "deepseek_v41": {"deepseekv4_1_flash": "RT2"},
    "kimi_k2": {"moonshotai-Kimi-K2": "T2"},
    "lfm2": {"lfm2_2_5_v4": "RT2", "lfm2_v2": "T2", "lfm2": "T2"},
    "olmo3": {"olmo3_instruct": "T2"},
    "granite": {"ibm-granite-granite-3.3-2B-Instruct": "T2"},
    "minimax_m2": {"MiniMax-M2": "RT2"},
}
# These write lists as Python does, where the grammar has plain JSON.
ONLY_READ = {"qwen3_coder_v2": "T2", "ByteDance-Seed-OSS": "RT2"}


def written(follower, message, **request):
    """What the template writes of the message after its generation prompt, up to the end of the turn."""
    asked = [user("Go on.")]
    prompt = follower.turn(messages=asked, **request).prompt.text
    whole = follower.turn(messages=[*asked, message], add_generation_prompt=False, **request).prompt.text
    reply = whole[len(commonprefix([prompt, whole])) :]
    if prompt.rstrip().endswith("<think>") and not whole.startswith(prompt.rstrip()):  # it drops earlier reasoning
        reply = "</think>" + whole[len(commonprefix([prompt.rpartition("<think>")[0], whole])) :]
    return TURN_END.split(reply)[0]


def assistant(calls=CALLS, **fields):
    made = [{"id": f"call{n:05}", "function": {"name": one[0], "arguments": one[1]}} for n, one in enumerate(calls)]
    return {"role": "assistant", "reasoning": REASONING, "content": WORDS, "tool_calls": made, **fields}


def check(template, parts, *, as_tokens=True, held=True):
    follower = Follower(tokenizer_for(template, as_tokens=as_tokens))
    reasoning, words = REASONING * ("R" in parts), WORDS * ("T" in parts)
    for calls in [CALLS] if "2" in parts else [CALLS[:1], CALLS[1:]]:
        request = {"tools": TOOLS, "enable_thinking": True}
        reply = written(follower, assistant(calls, reasoning=reasoning, content=words), **request)
        assert follower.says(reply, held=held, **request) == (reasoning, words, calls)
    return follower.turn(**request).params.plan.splitter.syntax.calls.names


def cases(of_each):
    return [(name, *case) for name, group in PASSING.items() for case in list(group.items())[of_each]]


@pytest.mark.parametrize(("name", "template", "parts"), cases(slice(1)))
def test_a_turn_comes_back_in_each_format(all_templates, name, template, parts):
    assert name in check(all_templates[template], parts)


@pytest.mark.slow
@pytest.mark.parametrize("as_tokens", [True, False])
@pytest.mark.parametrize(("name", "template", "parts"), cases(slice(None)))
def test_a_turn_comes_back_from_each_template_whether_or_not_its_markers_are_tokens(
    all_templates, name, template, parts, as_tokens
):
    assert name in check(all_templates[template], parts, as_tokens=as_tokens)


@pytest.mark.parametrize(("template", "parts"), ONLY_READ.items())
def test_other_spellings_of_a_value_are_read(all_templates, template, parts):
    check(all_templates[template], parts, held=False)


def test_gpt_oss_takes_back_a_turn_with_reasoning_and_words_beside_its_call(templates):
    reply = written(Follower(tokenizer_for(templates["gptoss"])), assistant(), tools=TOOLS)
    assert f"{REASONING}\n\n{WORDS}" in reply
