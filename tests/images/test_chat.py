"""Images in conversations: in Python, in a file of requests, and in the server's three dialects."""

import base64
import json
import socket
from contextlib import closing

import pytest
from core_engine import LLM, AsyncLLM, RequestError, SamplingParams
from core_engine.chat.request import ChatRequest
from core_engine.cli.main import main

from tests.images.families import IMAGE, TEMPLATE, data_url, noise, saved
from tests.images.test_families import SMALL
from tests.server.dialects import anthropic_for
from tests.server.serving import CHAT, MESSAGES, RESPONSES, metrics, post, sdk_for, server_thread

FILE, OTHER = saved(noise(40, 24)), saved(noise(24, 32, seed=1))
URL = data_url(FILE)
GREEDY = SamplingParams(temperature=0, max_tokens=6)
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
WRITES_CALLS = "{% for call in message.tool_calls or [] %}{{ call.function.name }}{% endfor %}{{ eos_token }}"


def text(words):
    return {"type": "text", "text": words}


def image(url=URL, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def bodies(url):
    """One question in each dialect."""
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    source = source if url.startswith("data:") else {"type": "url", "url": url}
    return {
        CHAT: {"messages": [user(image(url), text("Hello"))], "max_tokens": 6},
        RESPONSES: {"input": [user({"type": "input_image", "image_url": url}, text("Hello"))], "max_output_tokens": 6},
        MESSAGES: {"messages": [user({"type": "image", "source": source}, text("Hello"))], "max_tokens": 6},
    }


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint("qwen3_vl").folder, **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(checkpoint):
    template = TEMPLATE.replace("MARKER", "<image>").replace("{{ eos_token }}", WRITES_CALLS)
    with AsyncLLM(checkpoint("qwen3_vl").folder, **SMALL) as llm, server_thread(llm, template) as client:
        yield client


@pytest.fixture(scope="module")
def answer(llm):
    return llm.chat([user(image(), text("Hello"))], GREEDY)[0]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_conversation_has_the_processors_tokens(checkpoint, name):
    tiny, first, second = checkpoint(name), noise(40, 24), noise(24, 32, seed=1)
    messages = [
        user({"type": "image", "image": first}, text("What is this?")),
        {"role": "assistant", "content": [text("A fox.")]},
        user(text("And\n"), {"type": "image", "image": second}),
    ]
    rendered = tiny.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    expected = tiny.processor(text=[rendered], images=[[first, second]], add_special_tokens=False)["input_ids"][0]
    with LLM(tiny.folder, **SMALL) as llm:
        [result] = llm.chat(messages, GREEDY)
        [plain] = llm.generate({"prompt_token_ids": expected, "multi_modal_data": {"image": [first, second]}}, GREEDY)
    assert result.prompt_token_ids == expected and result.outputs[0].token_ids == plain.outputs[0].token_ids


def test_each_librarys_part_is_the_same_image(llm, answer):
    picture = noise(40, 24)
    for part in ({"type": "image_pil", "image_pil": picture}, {"type": "image", "url": URL}):
        assert llm.chat([user(part, text("Hello"))], GREEDY)[0].outputs[0].token_ids == answer.outputs[0].token_ids
    [other] = llm.chat([user(image(data_url(saved(noise(40, 24, seed=2)))), text("Hello"))], GREEDY)
    assert other.outputs[0].token_ids != answer.outputs[0].token_ids


def test_a_users_text_that_spells_the_marker_stays_text(llm, answer):
    [result] = llm.chat([user(text("<image> <ima"), image(), text("ge> <image>"))], GREEDY)
    assert result.prompt_token_ids.count(IMAGE) == answer.prompt_token_ids.count(IMAGE)
    assert llm.get_tokenizer().decode(result.prompt_token_ids, skip_special_tokens=True).count("<image>") == 3


def test_low_detail_scales_an_image_down(checkpoint):
    large = data_url(saved(noise(1024, 32)))
    with LLM(checkpoint("qwen3_vl").folder, mm_processor_kwargs={"max_pixels": 10**6}, max_model_len=512) as llm:
        assert llm.chat([user(image(large, detail="low"))], GREEDY)[0].prompt_token_ids.count(IMAGE) == 64 * 2
        with pytest.raises(RequestError, match="take 512 tokens"):
            llm.chat([user(image(large, detail="high"))], GREEDY)


@pytest.mark.parametrize(
    ("messages", "template", "cause"),
    [
        ([{"role": "system", "content": [image()]}], None, "put it into a user's message"),
        ([user({"type": "image"})], None, "has no image"),
        ([user(image(detail="tiny"))], None, "detail must be"),
        ([user({"type": "video_url", "video_url": {"url": URL}})], None, "text and image parts"),
        ([user(image(), text("Hi"))], TEMPLATE.replace("MARKER", ""), "leaves out images"),
        ([user(image(), text("Hi"))], TEMPLATE.replace("MARKER", "[a picture]"), "0 of <image> for 1 images"),
        ([user(image())], "{% for one in messages %}{{ one.content }}{% endfor %}", "leaves out a message"),
    ],
)
def test_an_image_is_never_dropped(llm, messages, template, cause):
    with pytest.raises(RequestError, match=cause):
        llm.chat(messages, GREEDY, chat_template=template)


def test_a_tools_image_follows_its_result_if_the_template_has_no_place_for_it(llm):
    messages = [user(image(), text("Hi")), CALL, {"role": "tool", "content": [text("Done"), image(data_url(OTHER))]}]
    template = TEMPLATE.replace("{{ eos_token }}", WRITES_CALLS)
    for marker, ending in [
        ("<image>", "tool:\nDone<image></s>\nassistant:"),
        ("{{ '<image>' if message.role == 'user' }}", "tool:\nDone</s>\nuser:\n<image></s>\nassistant:"),
    ]:
        prompt = llm.engine.chat.render(
            ChatRequest(messages=messages, chat_template=template.replace("MARKER", marker))
        )
        assert prompt.text.endswith(ending) and prompt.images == (URL, data_url(OTHER))


def test_a_file_of_requests_takes_images(checkpoint, answer, tmp_path):
    lines = [
        {"messages": [user(image(), text("Hello"))]},
        {"url": CHAT, "body": {"messages": [user(image(), text("Hello"))]}},
        {"prompt_token_ids": answer.prompt_token_ids, "multi_modal_data": {"image": URL}},
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--input", source, "--output", tmp_path / "out.jsonl", "--temperature", 0, "--max-tokens", 6]
    assert not main(["generate", *map(str, [checkpoint("qwen3_vl").folder, *flags, "--max-model-len", 300])])
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [result["outputs"][0]["text"] for result in results] == [answer.outputs[0].text] * 3


def test_the_three_dialects_give_one_answer_and_encode_once(client, answer):
    before, asked, tokens = metrics(client)["vllm:images_encoded_total"], bodies(URL), answer.prompt_token_ids
    greedy = {"model": "tiny", "extra_body": {"temperature": 0}}
    completion = sdk_for(client).chat.completions.create(**asked[CHAT], **greedy)
    response = sdk_for(client).responses.create(**asked[RESPONSES], **greedy)
    message = anthropic_for(client).messages.create(**asked[MESSAGES], **greedy)
    texts = {completion.choices[0].message.content, response.output_text, message.content[0].text}
    assert texts == {answer.outputs[0].message["content"]}

    counted = anthropic_for(client).messages.count_tokens(model="tiny", messages=asked[MESSAGES]["messages"])
    assert completion.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens == len(tokens)
    assert post(client, "/tokenize", messages=asked[CHAT]["messages"])["tokens"] == tokens

    later = sdk_for(client).responses.create(
        input="And?", previous_response_id=response.id, max_output_tokens=1, **greedy
    )
    assert later.usage.input_tokens_details.cached_tokens >= len(tokens) // 16 * 16 > 0
    assert metrics(client)["vllm:images_encoded_total"] == before + 1


def test_a_tools_result_may_hold_an_image(client):
    def tokens(with_image):
        block, item = (
            bodies(URL)[path][key][0]["content"][:with_image]
            for path, key in ((MESSAGES, "messages"), (RESPONSES, "input"))
        )
        use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Done"), *block]}
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": "a", "output": [text("Done"), *item]}
        return [
            post(client, f"{MESSAGES}/count_tokens", messages=[user(text("Hi")), use, user(result)])["input_tokens"],
            post(client, RESPONSES, input=[user(text("Hi")), call, output], max_output_tokens=1)["usage"][
                "input_tokens"
            ],
        ]

    assert tokens(1) == [count + 5 * 3 for count in tokens(0)]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_the_server_fetches_no_url_and_opens_no_path(client, path, tmp_path):
    (file := tmp_path / "photo.png").write_bytes(FILE)
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/photo.png", file.as_uri(), str(file)):
            response = client.post(path, json=bodies(url)[path])
            assert response.status_code == 400 and "is fetched" in response.text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    response = client.post(path, json=bodies(f"data:image/png;base64,{base64.b64encode(FILE[:99]).decode()}")[path])
    assert response.status_code == 400 and "image 1: it is damaged" in response.text


def test_a_body_has_room_for_photos(client):
    padded = data_url(FILE + bytes(15 * 2**20))
    assert post(client, CHAT, **bodies(padded)[CHAT])["choices"]
