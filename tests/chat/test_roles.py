"""OpenAI's roles reach every template in a form that it can take."""

import pytest

from tests.chat.conversations import call, result, tool, user
from tests.chat.replies import PLAIN, Follower, tokenizer_for


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def prompt(template, messages, **request):
    return Follower(tokenizer_for(template)).turn(messages=messages, **request).prompt.text


OPENING = [said("system", "Be kind."), said("developer", "Be brief."), user("Paris?")]
OLD_RESULT = said("function", "sunny", name="weather")


def test_system_and_developer_make_one_turn():
    assert prompt(PLAIN, OPENING) == "system: Be kind.\n\nBe brief.\nuser: Paris?\n"


def test_a_functions_result_is_a_tools_with_the_id_of_its_call():
    template = "{% for m in messages %}{{ m.role }} {{ m.tool_call_id }} {{ m.content or m.tool_calls }}|{% endfor %}"
    assert prompt(template, [call({}), OLD_RESULT]) == prompt(template, [call({}), result("sunny")])


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3_5_think", "qwen3", "gemma4", "gemma3", "gemma", "gptoss", "glm4_7", "llama3_1", "mistral_medium_3_5"),
        *("olmo3_instruct", "lfm2", "deepseekv3", "phi4", "mistralai-Mistral-Nemo-Instruct-2407"),
    ],
)
def test_real_templates_drop_nothing(all_templates, name):
    calling = call('{"city": "Lyon"}') | {"content": None}
    messages = [*OPENING, calling, OLD_RESULT, said("assistant", "Fine."), said("developer", "Rhyme."), user("More?")]
    text = prompt(all_templates[name], messages, tools=[tool()])
    assert not [
        words for words in ("kind.", "brief.", "Paris?", "Lyon", "sunny", "Fine.", "Rhyme.") if words not in text
    ]
    assert "None" not in text[text.index("Paris?") :]
    assert "sunny" in prompt(all_templates[name], [user("Paris?"), said("assistant", "Wait."), OLD_RESULT])


@pytest.mark.parametrize("tools", [[], [tool()]])
def test_calls_that_become_text_keep_the_reasoning_beside_them(tools):
    template = "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}|{% endfor %}"
    messages = [user("Paris?"), call({}) | {"reasoning": "Hm."}, result("sunny")]
    assert "assistant: Hm.<tool_call>" in prompt(template, messages, tools=tools)


def calls_of(*cities):
    made = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return said("assistant", "", tool_calls=made)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4", "gemma3", "mistral_medium_3_5"])
def test_results_come_in_the_order_of_their_calls(templates, name):
    asked = [user("Where?"), calls_of("Lyon", "Nice")]
    rainy, sunny = said("tool", "rainy", tool_call_id="Lyon"), said("tool", "sunny", tool_call_id="Nice")
    text = prompt(templates[name], [*asked, sunny, rainy], tools=[tool()])
    assert text == prompt(templates[name], [*asked, rainy, sunny], tools=[tool()])
    assert text.index("rainy") < text.index("sunny")


def test_a_template_may_name_a_function_only_in_its_calls_id():
    template = (
        "{{ tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% if m.tool_calls %}"
        "<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}"
        "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>{% endif %}{% endfor %}"
    )
    text = prompt(template, [user("Paris?"), call({}), result("sunny")], tools=[tool()])
    assert "<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{}" in text


def test_results_of_one_function_answer_its_calls_in_turn():
    template = "{% for m in messages %}{{ m.tool_call_id }} {{ m.content or m.tool_calls }}|{% endfor %}"
    assert prompt(template, [calls_of("Lyon", "Nice"), *[OLD_RESULT] * 3]).endswith("|Lyon sunny|Nice sunny| sunny|")


def test_an_empty_field_does_not_hide_the_reasoning_under_another_name():
    template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    assert prompt(template, [said("assistant", "Yes.", reasoning_content="", reasoning="Hm.")]) == "Hm.Yes."
