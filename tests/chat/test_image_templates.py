"""The templates of real vision-language models, as TRL's wheel ships them."""

import pytest
from core_engine.chat.request import ChatRequest
from core_engine.chat.turn import Chat

from tests.chat.conversations import call, result, tool
from tests.tiny import tiny_tokenizer

MARKERS = {
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "idefics3": "<image>",
    "mistral_medium_3_5": "[IMG]",
    "qwen3_5_think": "<|image_pad|>",
    "qwen3_vl": "<|image_pad|>",
}


def image(name):
    return {"type": "image", "image": name}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(params=MARKERS)
def model(request, templates):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([MARKERS[request.param]], special_tokens=True)
    tokenizer.chat_template = templates[request.param]
    return tokenizer, MARKERS[request.param]


def test_a_conversation_is_written_as_from_transformers_parts(model):
    tokenizer, marker = model
    messages = [
        {"role": "system", "content": [text("Answer briefly.")]},
        {"role": "user", "content": [text("What is this?"), image("a")]},
        {"role": "assistant", "content": [text("A fox.")]},
        {"role": "user", "content": [image("b"), image("c"), text("And these?\n"), image("d")]},
    ]
    prompt = Chat(tokenizer).render(ChatRequest(messages=messages))
    forms = [messages, [messages[0] | {"content": "Answer briefly."}, *messages[1:]]]
    expected = [tokenizer.apply_chat_template(one, tokenize=False, add_generation_prompt=True) for one in forms]
    assert prompt.text in expected and "Answer briefly." in prompt.text
    assert prompt.images == tuple("abcd") and prompt.text.count(marker) == 4


def test_a_tools_image_reaches_the_prompt(model):
    tokenizer, marker = model
    answer = result("") | {"content": [text("Done."), image("a")]}
    messages = [{"role": "user", "content": "Look."}, call({"city": "Paris"}), answer]
    prompt = Chat(tokenizer).render(ChatRequest(messages=messages, tools=[tool()]))
    assert prompt.images == ("a",) and prompt.text.count(marker) == 1 and "Done." in prompt.text
