"""A published model, through OpenAI's client."""

import pytest
import torch
from core_engine import AsyncLLM
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.images.families import data_url, saved
from tests.server.serving import metrics, sdk_for, server_thread

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}

pytestmark = pytest.mark.slow


def drawing(mode="RGB", ground="white"):
    image = Image.new(mode, (640, 320), ground)
    ImageDraw.Draw(image).ellipse((40, 40, 280, 280), "red")
    ImageDraw.Draw(image).text((330, 100), "STOP", "black", font_size=110)
    return image


def ask(client, file, question):
    content = [{"type": "image_url", "image_url": {"url": data_url(file)}}, {"type": "text", "text": question}]
    return sdk_for(client).chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": content}], temperature=0, max_tokens=24, logprobs=True
    )


def test_smolvlm_describes_a_picture_as_transformers_does():
    question = "Describe this picture."
    with AsyncLLM(SMOLVLM, dtype="float32", kv_cache_memory_bytes=2**28) as llm, server_thread(llm) as client:
        answer = ask(client, saved(drawing()), question)
        second = ask(client, saved(drawing()), "Which word is written there?")
        assert metrics(client)["vllm:images_encoded_total"] == 1
    assert "stop" in second.choices[0].message.content.lower()
    assert second.usage.prompt_tokens_details.cached_tokens > 9 * 64

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    messages = [
        {"role": "user", "content": [{"type": "image", "image": drawing()}, {"type": "text", "text": question}]}
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    output = model.generate(
        **inputs, do_sample=False, max_new_tokens=24, output_logits=True, return_dict_in_generate=True
    )
    [choice], length = answer.choices, inputs["input_ids"].shape[1]
    assert answer.usage.prompt_tokens == length
    assert (
        choice.message.content.strip()
        == processor.decode(output.sequences[0, length:], skip_special_tokens=True).strip()
    )
    found = torch.tensor([token.logprob for token in choice.logprobs.content])
    expected = torch.cat(output.logits).log_softmax(-1).amax(-1)[: len(found)]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_smolvlm_reads_phone_photos_as_a_person_does():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    files = [
        saved(drawing().rotate(90, expand=True), "JPEG", exif=sideways),
        saved(drawing().convert("CMYK"), "JPEG"),
        saved(drawing("RGBA", (0, 0, 0, 0))),
    ]
    with (
        AsyncLLM(SMOLVLM, kv_cache_memory_bytes=2**28, mm_processor_kwargs=ONE_TILE) as llm,
        server_thread(llm) as client,
    ):
        for file in files:
            assert "stop" in ask(client, file, "Which word is written there?").choices[0].message.content.lower()
            assert "red" in ask(client, file, "Which colour has the circle?").choices[0].message.content.lower()
