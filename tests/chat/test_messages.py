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


@pytest.mark.parametrize("role", ["human", "tool", "system"])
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


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_turn_that_the_template_would_drop_is_refused(prompt, role):
    with pytest.raises(RequestError, match=f"leaves out a message with the role '{role}'"):
        prompt([{"role": role, "content": "42"}, user("42")], chat_template="{{ messages[-1].content }}")


def test_a_template_that_would_print_a_list_of_parts_gets_none(prompt):
    template = "{% for m in messages if m.content is not string %}{{ m.content }}{% endfor %}"
    with pytest.raises(RequestError, match="leaves out"):
        prompt([user("hi")], chat_template=template)


def test_developer_is_system_unless_the_template_names_it(prompt):
    messages = [{"role": "developer", "content": "Be brief"}]
    assert prompt(messages, chat_template=PICKY) == "system: Be brief\n"
    assert prompt(messages, chat_template=PICKY.replace("'system'", "'developer'")) == "developer: Be brief\n"


@pytest.mark.parametrize(
    ("field", "remedy"),
    [
        ({"images": ["aGk="]}, "image_url parts"),
        ({"audio": {"id": "a"}}, "only text"),
        ({"function_call": {"name": "f"}}, "use tool_calls"),
        ({"prefix": True}, "use continue_final_message"),
        ({"tool_calls": ["f"]}, "must be a list of"),
    ],
)
def test_a_part_of_a_message_that_would_be_lost_is_refused(prompt, field, remedy):
    with pytest.raises(RequestError, match=remedy):
        prompt([user("hi"), {"role": "assistant", "content": None, **field}])


def test_a_refusal_and_earlier_reasoning_reach_the_template(prompt):
    message = {"role": "assistant", "content": None, "refusal": "No", "reasoning": "Hm"}
    assert prompt([message], chat_template="{{ messages[0].reasoning_content }} {{ messages[0].content }}") == "Hm No"


@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
@pytest.mark.parametrize("written", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_arguments_are_encoded_once_in_whichever_form_the_template_takes(prompt, arguments, written):
    template = "{% for c in messages[0].tool_calls %}{{ c.function.name }}{{ " + written + " }}{% endfor %}"
    assert prompt([call(arguments)], chat_template=template) == 'weather{"a": 1}'


def test_calls_are_spelled_out_for_a_template_that_takes_only_the_tools(prompt):
    text = prompt(
        [user("Paris?"), call({}), result("sun")], tools=[tool()], chat_template="{{ tools | length }}" + PICKY
    )
    assert text.startswith('1user: Paris?\nassistant: <tool_call>\n{"name": "weather"')


def test_a_template_that_takes_one_call_gets_each_before_its_own_result(prompt):
    template = "{% for m in messages %}{{ m.tool_calls[0].function.name if m.tool_calls else m.content }} {% endfor %}"
    calls = [{"id": name, "function": {"name": name}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ba"]
    assert prompt([{"role": "assistant", "tool_calls": calls}, *results], chat_template=template) == "a A b B "


def test_a_tool_gets_an_empty_description_only_if_the_template_needs_one(prompt):
    bare = [{"type": "function", "function": {"strict": True, "name": "f"}}]
    assert prompt([user("")], tools=bare, chat_template="{{ tools[0].function | tojson }}") == '{"name": "f"}'
    assert prompt([user("")], tools=bare, chat_template="{{ '/' + tools[0].function.description }}") == "/"
