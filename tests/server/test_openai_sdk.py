"""The openai package against `core-engine serve` with a real model."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from core_engine import LLM, SamplingParams
from pydantic import BaseModel, Field

from tests.server.serving import PATIENCE, server_process
from tests.tiny import SMOLLM2

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "smol", "messages": QUESTION, "temperature": 0}


class Place(BaseModel):
    city: Literal["Rome", "Paris", "Oslo"]
    rank: int = Field(ge=1, le=9)


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    flags = ("--served-model-name", "smol", "--api-key", "key", "--max-model-len", 512, "--max-pending-requests", 4)
    with (
        server_process(tmp_path_factory.mktemp("sdk") / "log", SMOLLM2, *flags) as (_, url),
        openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, timeout=PATIENCE) as sdk,
    ):
        yield sdk


def test_chat(sdk):
    answer = sdk.chat.completions.create(**ASK, max_tokens=10)
    assert "Paris" in answer.choices[0].message.content
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("smol").id] == [answer.model]


def test_with_a_seed_streamed_unstreamed_and_offline_agree_whatever_else_is_served(sdk):
    params = {"seed": 7, "temperature": 1.5, "max_tokens": 12}
    with LLM(SMOLLM2, max_model_len=512) as llm:
        expected = llm.chat(QUESTION, SamplingParams(**params))[0].outputs[0].text
    with ThreadPoolExecutor() as pool:
        other = pool.submit(sdk.completions.create, model="smol", prompt=["Once upon", "def f("], max_tokens=20)
        whole = pool.submit(sdk.chat.completions.create, **ASK | params)
        chunks = sdk.chat.completions.create(**ASK | params, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        assert whole.result().choices[0].message.content == expected
        assert len(other.result().choices) == 2


def test_parse_returns_the_pydantic_model(sdk):
    answer = sdk.chat.completions.parse(**ASK, response_format=Place, max_tokens=40)
    assert answer.choices[0].message.parsed.city == "Paris"


def test_json_mode_begins_an_object(sdk):
    answer = sdk.chat.completions.create(**ASK, response_format={"type": "json_object"}, max_tokens=3)
    assert answer.choices[0].message.content.startswith("{")


def test_a_streamed_tool_call_goes_round_trip(sdk):
    tools = [openai.pydantic_function_tool(Place)]
    body = {**ASK, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}
    with sdk.chat.completions.stream(**body) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert call.function.parsed_arguments == Place(**json.loads(call.function.arguments))

    messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Noted."}]
    assert (
        sdk.chat.completions.create(**ASK | {"messages": messages}, tools=tools, max_tokens=2)
        .choices[0]
        .message.content
    )


def test_each_refusal_raises_the_sdks_own_class(sdk):
    with pytest.raises(openai.AuthenticationError):
        sdk.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError) as raised:
        sdk.chat.completions.create(**ASK | {"model": "other"})
    assert raised.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as raised:
        sdk.chat.completions.create(**ASK, max_tokens=512)
    assert raised.value.code == "context_length_exceeded"
    long = {"model": "smol", "prompt": ["a"] * 4, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
    with sdk.completions.create(**long, stream=True), pytest.raises(openai.RateLimitError):
        sdk.chat.completions.create(**ASK)
