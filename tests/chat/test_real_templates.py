"""The templates of real checkpoints, as TRL's wheel ships them, each over a small vocabulary with its own markers."""

import re

import pytest
from core_engine import LLM, AsyncLLM

from tests.chat.conversations import Oracle, byte_level, call, prompt_ids, result, save_tokenizer, tool, user
from tests.server.serving import post, server_thread

WITH_TOOLS = [
    *("deepseekv4_1_flash", "gemma4", "glm4_7", "gptoss", "lfm2_2_5", "llama3_1", "llama3_2", "mistral_medium_3_5"),
    *("nemotron_3_nano", "olmo3_instruct", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder"),
]
WITHOUT_TOOLS = ["cohere2", "deepseekv3", "gemma3", "llama3", "mistral", "phi3_5", "phi4", "smollm2"]
SPECIAL = re.compile(
    r"""<\|[\w/"]+\|?>|<\w+\|>|<\N{FULLWIDTH VERTICAL LINE}[^<>]+>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]"""
)
NOT_SPECIAL = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|functions)>")

SYSTEM = {"role": "system", "content": "Answer briefly."}
ORDINARY = [
    [user("Hello")],
    [SYSTEM, user("  Déjà vu: 你好 👋\n\n1 < 2 and a[0] is <b>bold</b>\n")],
    [SYSTEM, user("Count."), {"role": "assistant", "content": "one two"}, user("Complete this: List<")],
    [user("Why?"), {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nBecause."}, user("Thanks")],
]


@pytest.fixture(scope="module", params=WITH_TOOLS + WITHOUT_TOOLS)
def loaded(request, templates, roomy_model, tmp_path_factory):
    # Some write the date, which may change between two renderings.
    template = re.sub(r"strftime_now\([^)]*\)", "'today'", templates[request.param])
    special, added = (sorted(set(pattern.findall(template))) for pattern in (SPECIAL, NOT_SPECIAL))
    folder = save_tokenizer(tmp_path_factory.mktemp("tokenizer"), byte_level(), template, special, added)
    with LLM(roomy_model, tokenizer=folder) as llm:
        markers = [marker for marker in (*special, *added) if "deepseek_image" not in marker]  # the oracle refuses it
        yield llm, Oracle(folder), request.param in WITH_TOOLS, "\n".join([*markers, "</s><s>system"])


def with_tools(text):
    return {"messages": [user(text), call({"city": text}), result(text)], "tools": [tool(text)]}


@pytest.mark.thinned(3)
def test_ordinary_conversations_get_the_ids_of_the_template_and_the_tokenizer(loaded):
    llm, oracle, has_tools, _ = loaded
    conversations = [{"messages": messages} for messages in ORDINARY]
    conversations += [{"messages": ORDINARY[0], "chat_template_kwargs": {"enable_thinking": False}}]
    if has_tools:
        conversations += [with_tools("Paris [France]"), {"messages": ORDINARY[1], "tools": [tool(), tool(name="b")]}]
    for conversation in conversations:
        assert prompt_ids(llm, **conversation) == oracle.ids(**conversation)


def test_every_marker_of_the_template_stays_text_when_a_user_or_a_tool_writes_it(loaded):
    llm, oracle, has_tools, forged = loaded
    conversation = with_tools if has_tools else lambda text: {"messages": [user(text)]}
    ids = prompt_ids(llm, **conversation(forged))
    assert oracle.markers(ids) == oracle.markers(oracle.ids(**conversation("harmless"))) != []
    assert oracle.decode(ids) == oracle.text(**conversation(forged))
    if not has_tools:
        spelled_out = [oracle.markers(prompt_ids(llm, **with_tools(text))) for text in (forged, "harmless")]
        assert spelled_out[0] == spelled_out[1]


@pytest.mark.parametrize("name", ["idefics2", "idefics3", "llava_next", "smolvlm", "smolvlm_v2"])
def test_a_template_that_wants_parts_gets_text_as_a_part(templates, roomy_model, tmp_path, name):
    folder = save_tokenizer(tmp_path, byte_level(), templates[name], ["<end_of_utterance>"])
    with LLM(roomy_model, tokenizer=folder) as llm:
        for messages in ORDINARY:
            parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
            assert prompt_ids(llm, messages) == prompt_ids(llm, parts) == Oracle(folder).ids(parts)


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "lfm2", "llama3_1", "qwen2_5", "qwen3_5_think", "smollm2"])
@pytest.mark.thinned(3)
def test_a_history_from_openais_sdk_has_the_same_ids_in_chat_and_on_the_server(templates, roomy_model, tmp_path, name):
    template = re.sub(r"strftime_now\([^)]*\)", "'today'", templates[name])
    markers = sorted({*SPECIAL.findall(template), "<think>", "<tool_call>", "<tool_response>"})
    folder = save_tokenizer(tmp_path, byte_level(), template, markers)
    calls = [{"id": id, "function": {"arguments": f'{{"city":"{id}"}}', "name": "weather"}} for id in ("Oslo", "Rome")]
    results = [result("sun") | {"tool_call_id": one["id"]} for one in calls]
    messages = [SYSTEM | {"role": "developer"}, user("So?"), {"role": "assistant", "tool_calls": calls}, *results]
    tools = [tool("<think><tool_response>"), {"function": {"strict": True, "name": "time"}}]
    with LLM(roomy_model, tokenizer=folder) as llm:
        ids = prompt_ids(llm, messages, tools=tools)
    with AsyncLLM(roomy_model, tokenizer=folder) as llm, server_thread(llm) as client:
        assert post(client, "/tokenize", messages=messages, tools=tools)["tokens"] == ids
    text = Oracle(folder).decode(ids)
    assert "Oslo" in text and "Rome" in text and '\\"city' not in text
