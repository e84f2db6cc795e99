import gzip
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from core_engine import LLM, SamplingParams
from core_engine.cli.main import main

GREEDY = ["--temperature", "0", "--max-tokens", "4"]
HI = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f", "description": "Adds.", "parameters": {"type": "object"}}}

RECORDS = [{"prompt": "Déjà vu\u2028again", "label": "café"}, {"messages": HI}, {"prompt": "two\nlines"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
SAVED = {
    "notepad": ("\r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"),
    "old mac": "\r".join(LINES).encode(),
    "powershell": ("\r\n".join(LINES) + "\r\n").encode("utf-16"),
    "utf-16 without a mark": "\n".join(LINES).encode("utf-16-be"),
    "joined files": b"\n \t\n".join(line.encode("utf-8-sig") for line in LINES),
    "commas": ",\n".join(LINES).encode(),
    "list": json.dumps(RECORDS).encode(),
    "indented list": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
}


@pytest.fixture(scope="module")
def llm(long_model):
    with LLM(long_model) as llm:
        yield llm


def answer(llm, request, **params):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 4} | params)
    return (llm.generate if isinstance(request, str) else llm.chat)(request, params, False)[0].outputs[0]


def lengths(run):
    return [len(result["outputs"][0]["token_ids"]) for result in run.results]


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_alike_however_it_was_saved(generate, llm, way):
    run = generate(SAVED[way], *GREEDY)
    assert [(result.get("prompt"), result.get("label"), result.get("text")) for result in run.results] == [
        ("Déjà vu\u2028again", "café", answer(llm, "Déjà vu\u2028again").text),
        ("<s>user: hi</s>\nassistant:", None, answer(llm, HI).text),
        ("two\nlines", None, answer(llm, "two\nlines").text),
    ]


def test_a_line_that_is_not_json_is_named_with_the_cause_and_spoils_no_other(generate):
    lines = [b"```json", b"// mine", b'{"prompt": "a",}', b"{'prompt': 'a'}", b'"caf\xe9"', b"", b'"fine"']
    run = generate(b"\n".join(lines), *GREEDY)
    assert {result["line"]: result.get("error") for result in run.results} == {
        1: "it is not JSON (a code fence at column 1)",
        2: "it is not JSON (a comment at column 1)",
        3: "it is not JSON (a comma after the last item at column 16)",
        4: "it is not JSON (a single quote at column 2)",
        5: "it is not UTF-8; save the file as UTF-8",
        7: None,
    }


def test_a_broken_list_is_refused_whole_with_the_place(generate):
    run = generate(b'[\n  "a",\n  "b"\n  "c"\n]')
    assert (run.status, run.out) == (1, "") and "at line 4, column 3" in run.err


def test_a_line_may_bring_tools_variables_and_a_role_in_capitals(generate, long_model, tmp_path):
    model = shutil.copytree(long_model, tmp_path / "model")
    template = "{{ mood }} {{ tools[0].function.name }} {{ messages[0].role }} {{ add_generation_prompt }}"
    template += " {{ messages[0].content }}"
    (model / "chat_template.jinja").write_text(template)
    line = {"messages": [{"role": " User", "content": "hi"}], "tools": [TOOL], "chat_template_kwargs": {"mood": "calm"}}
    run = generate([line, line | {"add_generation_prompt": False}, {"body": line}], *GREEDY, model=model)
    assert [result.get("prompt") for result in run.results] == [f"calm f user {b} hi" for b in (True, False, True)]


def test_lines_in_openais_batch_format_run(generate, llm):
    bodies = [
        ("/v1/chat/completions", {"model": "gpt-4o", "messages": HI, "max_completion_tokens": 6}),
        ("/chat/completions", {"messages": HI, "stream": True, "max_tokens": None}),
        ("/v1/completions", {"prompt": "one", "max_tokens": 2}),
        ("/v1/embeddings", {"input": "one"}),
        ("/v1/completions", {"prompt": ["one", "two"]}),
        ("/v1/completions", {"prompt": "one", "mirostat": 2}),
    ]
    lines = [{"custom_id": f"r{n}", "method": "POST", "url": url, "body": body} for n, (url, body) in enumerate(bodies)]
    results = generate(lines, *GREEDY).results
    assert [result.get("custom_id") for result in results] == [f"r{n}" for n in range(6)]
    expected = [answer(llm, HI, max_tokens=6), answer(llm, HI), answer(llm, "one", max_tokens=2)]
    assert [result["outputs"][0]["token_ids"] for result in results[:3]] == [one.token_ids for one in expected]
    for result, cause in zip(results[3:], ["its url must be", "2 prompts", "mirostat is not supported"], strict=True):
        assert cause in result["error"]


def test_a_line_can_force_a_call(generate):
    named = {"type": "function", "function": {"name": "f"}}
    [result] = generate([{"messages": HI, "tools": [named], "tool_choice": named}], "--seed=0").results
    assert '"f"' in result["text"] and result["text"].lstrip().startswith("<tool_call>")


def test_a_lines_constraint_replaces_that_of_the_flag_in_any_spelling(generate):
    own = [{}, {"structured_outputs": {"choice": ["b"]}}, {"guided_choice": ["c"]}, {"grammar": 'root ::= "d"'}]
    run = generate([{"prompt": "a", **line} for line in own], "--structured-outputs", '{"choice": ["a"]}')
    assert [result.get("text") for result in run.results] == ["a", "b", "c", "d"]


def test_the_users_own_fields_come_out_again(generate):
    own = {"id": 7, "label": None, "source": {"page": [1]}, "speed": 2, "tool": "saw", "step": 3, "model": "other"}
    own |= {"completion_tokens": 9, "generation_prompt": "g", "body": {"a": 1}}
    own |= {"documents": ["d"], "audio": "a.wav", "options": ["A"], "schema": "CREATE", "reasoning": "Because"}
    good, bad = generate([{"prompt": "a", **own}, {"prompt": "", **own}], *GREEDY).results
    assert good.items() >= own.items() and "error" not in good
    assert bad.items() >= own.items() and "empty" in bad["error"]


def test_an_own_field_with_the_name_of_one_of_ours_gets_a_prefix(generate, llm):
    [result] = generate([{"prompt": "a", "text": "t", "input_text": "u", "line": 9, "error": "e"}], *GREEDY).results
    assert "error" not in result and (result["line"], result["text"]) == (1, answer(llm, "a").text)
    assert {name: value for name, value in result.items() if name.startswith("input_")} == {
        "input_input_text": "t",
        "input_text": "u",
        "input_line": 9,
        "input_error": "e",
    }


def test_a_near_miss_of_a_parameter_is_refused(generate):
    meant = {"temprature": "temperature", "maxTokens": "max_tokens", "top-p": "top_p", "Seed": "seed"}
    meant |= {"sotp": "stop", "cachesalt": "cache_salt", "tool_choise": "tool_choice"}
    meant |= {"max_new_token": "max_new_tokens", "guided_choise": "guided_choice", "n_predic": "n_predict"}
    run = generate([{"prompt": "a", name: 1} for name in meant], *GREEDY)
    assert run.status == 1
    assert [result.get("error") for result in run.results] == [
        f"there is no parameter {name!r}; did you mean {right!r}? If it is yours, rename it"
        for name, right in meant.items()
    ]


def test_the_command_runs_on_any_thread(generate):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(generate, ["a"], *GREEDY).result().status == 0


@pytest.fixture(scope="module")
def opinionated(long_model, tmp_path_factory):
    """Its defaults make it greedy, with a strong penalty and a limit."""
    model = shutil.copytree(long_model, tmp_path_factory.mktemp("opinionated") / "model")
    (model / "generation_config.json").write_text('{"top_k": 1, "repetition_penalty": 3.0, "max_new_tokens": 24}')
    return str(model)


def test_the_checkpoints_defaults_apply_to_a_line_unless_it_or_a_flag_states_the_value(generate, opinionated, llm):
    line = {"prompt": "one", "ignore_eos": True}
    lines = [line, {"body": line}, line | {"repetition_penalty": 1}, line | {"max_tokens": 30}]

    def ids(repetition_penalty, max_tokens=24):
        return answer(
            llm, "one", ignore_eos=True, repetition_penalty=repetition_penalty, max_tokens=max_tokens
        ).token_ids

    def generated(*flags):
        return [result["outputs"][0]["token_ids"] for result in generate(lines, *flags, model=opinionated).results]

    assert ids(3) != ids(1) != ids(0.5)
    assert generated() == [ids(3), ids(3), ids(1), ids(3, 30)]
    assert generated("--repetition-penalty=0.5", "--max-tokens=9") == [
        ids(0.5, 9),
        ids(0.5, 9),
        ids(1, 9),
        ids(0.5, 30),
    ]
    assert lengths(generate(lines, "--generation-config=vllm", model=opinionated)) == [128, 128, 128, 30]


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_the_checkpoints_defaults_apply_to_typed_text_unless_a_flag_states_the_value(
    command, opinionated, llm, capsys, monkeypatch
):
    words, request = (["generate", opinionated, "hi"], "hi") if command == "generate" else (["chat", opinionated], HI)
    for flags, penalty in (([], 3), (["--repetition-penalty=1"], 1)):
        expected = answer(llm, request, ignore_eos=True, repetition_penalty=penalty, max_tokens=24).text
        monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
        assert main([*words, "--ignore-eos", *flags]) == 0
        assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.parametrize(
    "field",
    [
        {"thinking": {"type": "disabled"}},
        {"lora_request": "a"},
        {"system": "Be brief"},
        {"regex": "a"},
        {"suffix": "b"},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_asks_for_what_is_not_done_is_refused_and_may_be_renamed(generate, field):
    error = generate([{"messages": HI, **field}], *GREEDY).results[0]["error"]
    assert error.startswith(f"{next(iter(field))} is not supported") and error.endswith("If it is yours, rename it")


def test_a_parameter_beside_a_body_is_refused(generate):
    [result] = generate([{"max_tokens": 1, "body": {"prompt": "a"}}], *GREEDY).results
    assert "max_tokens belongs inside body" in result["error"]


def test_another_name_of_a_parameter_replaces_the_flag(generate, llm):
    line = {"prompt": "one", "max_new_tokens": 9, "repeat_penalty": 0.2}
    [result] = generate([line], *GREEDY, "--repetition-penalty=3").results
    assert result["text"] == answer(llm, "one", max_tokens=9, repetition_penalty=0.2).text


def test_a_prompt_comes_out_as_it_was_given_in_every_form_of_line(generate):
    lines = [{"prompt": "Hi"}, {"prompt": "Hi", "n_predict": 1}, {"body": {"prompt": "Hi"}}]
    assert [result["prompt"] for result in generate(lines, *GREEDY).results] == ["Hi"] * 3


def test_a_conversation_given_as_a_prompt_is_sent_to_messages(generate):
    assert "under messages" in generate([{"prompt": HI}], *GREEDY).results[0]["error"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(gzip.compress(b'"a"', mtime=0), "it is compressed"), (b"id,prompt\n1,Hi\n", "CSV")],
    ids=["gzip", "csv"],
)
def test_a_file_in_another_format_is_refused_whole(generate, content, cause):
    run = generate(content)
    assert (run.status, run.out) == (1, "") and cause in run.err


def test_a_constraint_that_is_not_json_gets_an_example(generate, capsys):
    with pytest.raises(SystemExit):
        generate(["a"], "--structured-outputs", "@schema.json")
    assert "is not JSON; give the JSON itself" in capsys.readouterr().err
