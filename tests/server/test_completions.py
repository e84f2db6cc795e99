import asyncio
import json
import math
import threading

import pytest
from core_engine import SamplingParams
from core_engine.engine.outputs import Logprob
from core_engine.server.vocabulary import Vocabulary, prompt_logprobs
from openai.types import Completion

from tests.server.serving import post, stream, streamed_texts
from tests.tiny import EOS

PATH = "/v1/completions"
PROMPT = "The capital of France is"


def offline(llm, prompt, **params):
    async def last():
        return [result async for result in llm.generate(prompt, SamplingParams(**params))][-1]

    return asyncio.run(last())


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"seed": 1, "n": 3},
        {"seed": 2, "n": 2, "best_of": 4},
        {"temperature": 0, "n": 3, "use_beam_search": True, "length_penalty": 0.5},
        {"seed": 3, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "min_tokens": 5},
        {"seed": 4, "presence_penalty": 1.0, "frequency_penalty": 0.5, "logit_bias": {"40": 4}},
        {"seed": 5, "truncate_prompt_tokens": 2, "ignore_eos": True, "skip_special_tokens": False},
        {"seed": 6, "structured_outputs": {"regex": "[a-f]{5}"}},
    ],
)
def test_streamed_unstreamed_and_offline_answers_are_the_same(client, llm, params):
    expected = offline(llm, PROMPT, **params).outputs
    whole = Completion.model_validate(post(client, PATH, prompt=PROMPT, **params), strict=True)
    assert [(c.text, c.finish_reason) for c in whole.choices] == [(o.text, o.finish_reason) for o in expected]
    assert whole.usage.completion_tokens == sum(len(output.token_ids) for output in expected)
    chunks = stream(client, PATH, prompt=PROMPT, **params)
    assert streamed_texts(chunks) == [output.text for output in expected]
    assert sum(bool(chunk["choices"][0]["finish_reason"]) for chunk in chunks) == len(expected)


def test_batches_of_text_and_of_ids_number_their_choices_by_prompt_then_sample(client, llm):
    prompts, params = [PROMPT, "Hello", "one two"], {"n": 2, "seed": 0}
    expected = [output.text for prompt in prompts for output in offline(llm, prompt, **params).outputs]
    ids = [llm.get_tokenizer().encode(prompt) for prompt in prompts]
    for batch in (prompts, ids):
        whole = post(client, PATH, prompt=batch, **params)
        assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate(expected))
        assert whole["usage"]["prompt_tokens"] == sum(map(len, ids))
        assert streamed_texts(stream(client, PATH, prompt=batch, **params)) == expected
    assert post(client, PATH, prompt=ids[0], **params)["choices"][0]["text"] == expected[0]


def test_no_part_of_a_stop_string_that_spans_tokens_is_streamed(client):
    body = {"prompt": PROMPT, "seed": 0, "guided_regex": "ab#x#yz(#@~cd)?", "stop": "#@~", "max_tokens": 30}
    body["logit_bias"] = {EOS: -100}
    chunks = stream(client, PATH, **body)
    assert streamed_texts(chunks) == ["ab#x#yz"]
    assert chunks[-1]["choices"][0]["stop_reason"] == "#@~"


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echo_scores_the_prompt_and_then_the_answer(client, llm, max_tokens):
    params = {"max_tokens": max_tokens, "logprobs": 2, "temperature": 0}
    result = offline(llm, PROMPT, prompt_logprobs=2, **params)
    [choice] = post(client, PATH, prompt=PROMPT, echo=True, **params)["choices"]
    ids = result.prompt_token_ids + result.outputs[0].token_ids
    positions = result.prompt_logprobs + result.outputs[0].logprobs
    logprobs = choice["logprobs"]
    assert choice["text"] == PROMPT + result.outputs[0].text
    assert len(ids) == len(result.prompt_token_ids) + max_tokens
    expected = [position and position[id].logprob for id, position in zip(ids, positions, strict=True)]
    assert logprobs["token_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert logprobs["top_logprobs"][0] is None
    prompt_tokens = logprobs["tokens"][1 : len(result.prompt_token_ids)]  # BOS is not in the text
    starts = [len("".join(prompt_tokens[:count])) for count in range(len(prompt_tokens) + bool(max_tokens))]
    assert logprobs["text_offset"][: len(starts) + 1] == [0, *starts]
    if max_tokens:
        assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())

    pieces = [chunk["choices"][0]["logprobs"] for chunk in stream(client, PATH, prompt=PROMPT, echo=True, **params)]
    assert {name: [item for piece in pieces for item in piece[name]] for name in logprobs} == logprobs


def test_a_long_streamed_echo_is_written_off_the_event_loop(client, monkeypatch):
    real, writers = Vocabulary.completion_logprobs, []

    def write(self, token_ids, *args, **options):
        writers.append((len(token_ids) > 300, threading.current_thread()))
        return real(self, token_ids, *args, **options)

    monkeypatch.setattr(Vocabulary, "completion_logprobs", write)
    for prompt in ([5], [5] * 300):
        stream(client, PATH, prompt=prompt, echo=True, logprobs=1, max_tokens=1)
    (_, event_loop), (is_long, writer) = writers
    assert is_long and writer is not event_loop


def test_echo_alone_returns_the_prompt(client):
    [choice] = post(client, PATH, prompt=PROMPT, echo=True, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"]) == (PROMPT, None)


def test_a_logprob_of_minus_infinity_is_valid_json(llm):
    vocabulary, positions = Vocabulary(llm.get_tokenizer()), [{7: Logprob(-math.inf, 9, "a")}]
    for shown in (
        vocabulary.completion_logprobs([7], positions, as_ids=False),
        vocabulary.chat_logprobs([7], positions, top=1, as_ids=False),
        prompt_logprobs(positions),
    ):
        assert "-9999.0" in json.dumps(shown, allow_nan=False)


def test_vllms_extra_output_fields(client, llm):
    extras = {"return_token_ids": True, "return_tokens_as_token_ids": True, "prompt_logprobs": 0, "logprobs": 0}
    [choice] = post(client, PATH, prompt=PROMPT, seed=0, **extras)["choices"]
    result = offline(llm, PROMPT, seed=0)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (result.prompt_token_ids, result.outputs[0].token_ids)
    assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in choice["token_ids"]]
    assert [list(position) for position in choice["prompt_logprobs"][1:]] == [
        [str(id)] for id in result.prompt_token_ids[1:]
    ]


def test_usage_counts_cached_tokens_and_a_salt_keeps_caches_apart(client):
    def cached(salt):
        usage = post(client, PATH, prompt=list(range(2, 300)), max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached("a") == 0
    assert 256 <= cached("a") < 298
    assert cached("b") == 0


def test_null_is_accepted_for_every_optional_field(client):
    fields = client.get("/openapi.json").json()["components"]["schemas"]["CompletionRequest"]["properties"]
    answer = post(client, PATH, **dict.fromkeys(fields) | {"prompt": PROMPT, "ignore_eos": True})
    assert answer["usage"]["completion_tokens"] == 16


def test_tokenize_and_detokenize_are_the_tokenizers_own(client, llm):
    tokenizer, messages = llm.get_tokenizer(), [{"role": "user", "content": "Hello"}]
    answer = post(client, "/tokenize", prompt="Hello é", return_token_strs=True)
    assert (answer["tokens"], answer["max_model_len"]) == (tokenizer.encode("Hello é"), 8192)
    assert answer["count"] == len(answer["token_strs"]) == len(answer["tokens"])
    assert post(client, "/detokenize", tokens=answer["tokens"]) == {"prompt": "<s>Hello é"}
    assert post(client, "/tokenize", prompt="Hello é", add_special_tokens=False)["tokens"] == answer["tokens"][1:]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert post(client, "/tokenize", messages=messages)["tokens"] == expected
    assert client.get("/tokenizer_info").json()["eos_token"] == "</s>"
