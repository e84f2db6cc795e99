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
