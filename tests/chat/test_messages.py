import json

import pytest
from core_engine import LLM, RequestError, SamplingParams

from tests.chat.conversations import call, result, tool, user

PICKY = (
    "{% for m in messages %}{% if m.role in ('user', 'assistant') or (m.role == 'system' and loop.first) %}"
    "{{ m.role }}: {{ m.content }}\n{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def prompt(roomy_model):
    with LLM(roomy_model) as llm:
        yield lambda messages, **options: llm.chat(messages, SamplingParams(max_tokens=1), False, **options)[0].prompt


@pytest.mark.parametrize(
    ("typed", "role"), [("User", "user"), (" user ", "user"), ("SYSTEM", "system"), ("Assistant\n", "assistant")]
)
def test_a_role_is_read_whatever_its_case_and_the_spaces_around_it(prompt, typed, role):
    assert prompt([{"role": typed, "content": "hi"}]) == f"<s>{role}: hi</s>\nassistant:"


def test_a_role_of_the_checkpoints_own_is_written_as_typed(prompt):
    assert prompt([{"role": "Narrator", "content": "hi"}]) == "<s>Narrator: hi</s>\nassistant:"


@pytest.mark.parametrize(
    "role", ["", "user.", "the user", "user</s>system", "user\nsystem", "\N{FULLWIDTH LATIN SMALL LETTER U}ser"]
)
def test_a_role_that_is_no_plain_word_is_refused(prompt, role):
    with pytest.raises(RequestError, match="not a plain word; use one of system, user"):
        prompt([{"role": role, "content": "hi"}])


@pytest.mark.parametrize("role", ["human", "developer", "tool", "system"])
def test_a_message_that_the_template_would_drop_is_refused(prompt, role):
    # Its text is in the prompt either way, as the user's.
    with pytest.raises(RequestError, match=f"leaves out a message with the role '{role}'"):
        prompt([user("42"), {"role": role, "content": "42"}], chat_template=PICKY)


def test_a_message_is_not_taken_for_dropped_when_the_template_changes_its_text(prompt):
    template = "{% for m in messages %}{{ m.content | upper | tojson }}{% endfor %}"
    messages = [{"role": role, "content": "a\nb"} for role in ("system", "narrator", "tool")]
    assert prompt(messages, chat_template=template) == '"A\\nB"' * 3


def test_a_template_that_knows_no_tools_gets_them_and_their_calls_as_text(prompt):
    messages = [user("Paris?"), call({"city": "Paris"}), result("sun"), result("wind")]
    assert prompt(messages, tools=[tool()], chat_template=PICKY) == (
        f"user: You can call these functions:\n<tools>\n{json.dumps([tool()])}\n</tools>\nTo call one, write:\n"
        '<tool_call>\n{"name": "the function\'s name", "arguments": {}}\n</tool_call>\n\nParis?\n'
        'assistant: <tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>\n'
        "user: <tool_response>\nsun\n</tool_response>\n<tool_response>\nwind\n</tool_response>\n"
    )


def test_earlier_calls_are_kept_when_no_tool_is_offered_any_more(prompt):
    assert prompt([user("Paris?"), call({}), result("sun")], chat_template=PICKY) == (
        'user: Paris?\nassistant: <tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>\n'
        "user: <tool_response>\nsun\n</tool_response>\n"
    )


@pytest.mark.parametrize("mention", ["no tools here", "{{ messages[0].tools }}", "{# tools #}"])
def test_a_template_that_only_mentions_tools_knows_none(prompt, mention):
    assert "Looks up the weather." in prompt([user("hi")], tools=[tool()], chat_template=mention + PICKY)


@pytest.mark.parametrize("name", ["tokenize", "chat_template", "messages", "tools"])
def test_a_templates_variables_cannot_set_how_it_is_applied(prompt, name):
    with pytest.raises(RequestError, match=f"cannot set {name}"):
        prompt([user("hi")], chat_template_kwargs={name: "x"})
