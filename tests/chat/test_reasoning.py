"""Stops, budgets and grammars apply where they should in a reply that reasons."""

import json

import pytest
from core_engine import LLM, RequestError, SamplingParams
from core_engine.chat.events import End

from tests.chat.conversations import user
from tests.chat.replies import PLAIN, Follower, follower_of, function, is_allowed, tokenizer_for
from tests.tiny import EOS, always_guessing

OPENS = PLAIN + "{% if add_generation_prompt %}assistant: <think>\n{% endif %}{# </think> <tool_call> <|user|> #}"
UNIT = {"properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"], "additionalProperties": False}
AS_UNIT = {"structured_outputs": {"json": UNIT | {"type": "object"}}}
TOOLS = [function("weather", UNIT)]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"unit": "C"}}\n</tool_call>'
both_vocabularies = pytest.mark.parametrize("as_tokens", [True, False])


@both_vocabularies
def test_a_stop_string_applies_to_the_answer_only(as_tokens):
    follower = follower_of("hermes", "qwen3", as_tokens)
    turn = follower.turn({"stop": ["END", "\n"]})
    [*_, last] = follower.recite(turn, "<think>\nThe END\nis near.\n</think>\n\nYes END no")
    reasoning, text, end = turn.parser().feed(last)
    assert (reasoning.text, text.text, end.reason, end.stop) == ("The END\nis near.", "Yes ", "stop", "END")


@both_vocabularies
@pytest.mark.parametrize("template", [OPENS, PLAIN + "{# <think></think> #}"])
def test_the_model_thinks_freely_and_then_its_answer_fits(template, as_tokens):
    follower, opening = Follower(tokenizer_for(template, as_tokens=as_tokens)), "<think>" * (template != OPENS)
    thought = f"{opening}Not {{JSON.\n</think>\n\n"
    assert follower.says(thought + '{"unit": "C"}', AS_UNIT) == ("Not {JSON.", '{"unit": "C"}', [])
    assert follower.says(thought + CALL, tools=TOOLS, tool_choice="required")[2] == [("weather", {"unit": "C"})]
    for wrong in (thought + "Sure", thought + '{"unit": "K"}', thought):
        with pytest.raises(AssertionError, match="may not follow"):
            follower.says(wrong, AS_UNIT)


def test_with_thinking_off_a_structured_answer_begins_at_once():
    follower = follower_of("hermes", "qwen3")
    think = follower.tokenizer.convert_tokens_to_ids("<think>")
    may_think = [is_allowed(follower.start(follower.turn(AS_UNIT, enable_thinking=on)), think) for on in (True, False)]
    assert may_think == [True, False]


def test_harmonys_structured_answer_is_in_its_final_channel():
    text = '<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{"unit": "F"}'
    assert follower_of("openai", "openai_gptoss").says(text, AS_UNIT) == ("Hm.", '{"unit": "F"}', [])


def test_the_end_counts_the_tokens_of_the_reasoning():
    follower = follower_of("hermes", "qwen3")
    turn = follower.turn()
    assert turn.parser().feed(follower.recite(turn, "<think>#$%</think>ok")[-1])[-1] == End("stop", None, 3)


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    tokenizer_for(OPENS).save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


@pytest.fixture(scope="module")
def llm(roomy_model, tokenizer_folder):
    with LLM(roomy_model, tokenizer=tokenizer_folder) as llm:
        yield llm


def replies(llm, tools=None, tool_choice="auto", **params):
    params = SamplingParams(**{"n": 4, "seed": 0, "max_tokens": 600} | params)
    options = {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False}
    return llm.chat([user("Go.")], params, use_tqdm=False, **options)[0].outputs


def ids_of(llm, *tokens):
    return llm.get_tokenizer().convert_tokens_to_ids(list(tokens))


@pytest.mark.parametrize("budget", [0, 7])
def test_reasoning_is_closed_when_its_budget_is_spent_and_the_answer_fits(llm, budget):
    closing = llm.get_tokenizer().encode("\n</think>", add_special_tokens=False)
    eager_to_end = {EOS: 5, closing[-1]: -100}
    for output in replies(llm, thinking_token_budget=budget, logit_bias=eager_to_end, **AS_UNIT):
        assert output.token_ids[budget : budget + len(closing)] == closing
        assert json.loads(output.message["content"])["unit"] in "CF"


def test_a_budget_needs_a_conversation(llm):
    with pytest.raises(RequestError, match="needs a conversation"):
        llm.generate("Go.", SamplingParams(thinking_token_budget=3))


def test_a_stop_string_that_is_a_special_token_stops(llm):
    [special] = ids_of(llm, "<|user|>")
    params = {"stop": ["<|user|>"], "logit_bias": {special: 100}, "max_tokens": 9}
    [plain] = llm.generate("Go.", SamplingParams(**params), use_tqdm=False)[0].outputs
    for output in (plain, *replies(llm, thinking_token_budget=0, **params)):
        assert (output.finish_reason, output.stop_reason, output.token_ids.count(special)) == ("stop", "<|user|>", 1)


def chosen_calls(llm):
    bias = dict.fromkeys(ids_of(llm, "<tool_call>"), 4) | {EOS: -20}
    outputs = replies(llm, TOOLS, logit_bias=bias, thinking_token_budget=5) + replies(llm, TOOLS, logit_bias=bias, n=1)
    assert all(json.loads(one.message["tool_calls"][0]["function"]["arguments"])["unit"] in "CF" for one in outputs)
    return [output.token_ids for output in outputs]


@pytest.mark.parametrize(
    "options",
    [always_guessing(3), pytest.param({"distributed_executor_backend": "mp"}, marks=pytest.mark.slow)],
)
def test_guessing_and_running_ahead_do_not_slip_past_the_start_of_a_call(llm, roomy_model, tokenizer_folder, options):
    with LLM(roomy_model, tokenizer=tokenizer_folder, **options) as other:
        assert chosen_calls(other) == chosen_calls(llm)


def test_each_beam_follows_its_own_reply(llm):
    beams = {"use_beam_search": True, "temperature": 0, "n": 2, "thinking_token_budget": 2}
    for output in replies(llm, TOOLS, "required", **beams):
        assert json.loads(output.message["tool_calls"][0]["function"]["arguments"])["unit"] in "CF"


@pytest.mark.parametrize("endless", [{"ignore_eos": True}, {"min_tokens": 150}])
def test_a_chosen_call_is_whole_where_the_reply_may_not_end(llm, endless):
    bias = dict.fromkeys(ids_of(llm, "<tool_call>"), 100)
    for output in replies(llm, TOOLS, logit_bias=bias, max_tokens=150, **endless):
        assert json.loads(output.message["tool_calls"][0]["function"]["arguments"])["unit"] in "CF"


@pytest.mark.parametrize("name", ["ibm-granite-granite-3.3-2B-Instruct", "Kimi-K3"])
def test_a_request_switches_a_template_whose_variable_is_thinking(all_templates, name):
    follower = Follower(tokenizer_for(all_templates[name]))
    on, off = (follower.turn(chat_template_kwargs={"thinking": one}).prompt.text for one in (True, False))
    assert on != off
    assert [follower.turn(enable_thinking=one).prompt.text for one in (True, False)] == [on, off]
    assert follower.turn(reasoning_effort="none").prompt.text == off


def test_a_templates_own_variable_for_the_reasoning_is_not_taken_for_a_switch():
    template = "{% for m in messages %}{% if m.thinking %}{% set thinking = m.thinking %}{% endif %}{{ thinking }}"
    follower = Follower(tokenizer_for(template + "{{ m.content }}{% endfor %}"))
    assert follower.turn(enable_thinking=True).prompt.text == "Go on."


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@both_vocabularies
def test_harmonys_second_analysis_is_reasoning_too(as_tokens):
    follower, thoughts = follower_of("openai", "openai_gptoss", as_tokens), THOUGHT + THOUGHT.replace("Hm", "END")
    assert follower.says(f"{thoughts}<|channel|>final<|message|>Yes.", {"stop": "END"}) == ("Hm.END.", "Yes.", [])
    call = '<|channel|>commentary to=functions.weather<|message|>{"unit": "C"}'
    assert follower.says(thoughts + call, tools=TOOLS) == ("Hm.END.", "", [("weather", {"unit": "C"})])
    with pytest.raises(AssertionError, match="may not follow"):
        follower.says(thoughts + call.replace("C", "K"), tools=TOOLS)


def test_a_spent_budget_closes_reasoning_that_opens_again():
    follower = follower_of("openai", "openai_gptoss")
    empty = THOUGHT.replace("Hm.", "")
    assert follower.says(f"{empty * 2}<|channel|>final<|message|>Yes.", {"thinking_token_budget": 0})[1] == "Yes."
    with pytest.raises(AssertionError, match="may not follow"):
        follower.says(empty + THOUGHT, {"thinking_token_budget": 0})
