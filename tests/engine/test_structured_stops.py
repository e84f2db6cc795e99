"""A structured output that ends with "stop" is whole and valid, whatever stopped it."""

from contextlib import closing

import pytest
from core_engine import EngineError, RequestError, SamplingParams
from core_engine.engine.blocking import outcomes

OBJECT = {"json": {"const": {"a": True}}}


def generate(llm, structured, **settings):
    params = SamplingParams(structured_outputs=structured, **{"seed": 0, "max_tokens": 60} | settings)
    return llm.generate("Hello", params, use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize(
    ("structured", "stop"),
    [
        ({"choice": ["very good", "very bad"]}, " "),
        ({"regex": r"\d\d\.\d\d"}, "."),
        ({"grammar": 'root ::= [0-9] "," [0-9]'}, ","),
        (OBJECT, "}"),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"use_beam_search": True, "best_of": 2}], ids=["sampled", "beams"])
def test_a_stop_that_leaves_any_form_unfinished_is_an_error(llm, structured, stop, settings):
    with pytest.raises(RequestError, match="cut the structured output short"):
        generate(llm, structured, stop=stop, **settings)


@pytest.mark.parametrize(
    ("structured", "settings", "texts"),
    [
        (OBJECT, {"stop": "}", "include_stop_str_in_output": True}, ['{"a":true}', '{"a": true}']),
        ({"choice": ["the end"]}, {"stop": "nd", "include_stop_str_in_output": True}, ["the end"]),
        ({"regex": "é( the| t)"}, {"stop": "he", "logit_bias": {1: -100}}, ["é t"]),
    ],
)
def test_a_stop_that_leaves_it_whole_is_a_success(llm, structured, settings, texts):
    output = generate(llm, structured, **settings)
    assert output.text in texts and (output.finish_reason, output.stop_reason) == ("stop", settings["stop"])


def test_a_stop_token_is_judged_without_the_text(llm):
    settings = {"stop_token_ids": llm.get_tokenizer().convert_tokens_to_ids(["}"]), "detokenize": False}
    assert generate(llm, OBJECT, **settings, include_stop_str_in_output=True).finish_reason == "stop"
    with pytest.raises(RequestError, match="cut the structured output short"):
        generate(llm, OBJECT, **settings)


def test_a_sample_that_was_cut_shows_no_finish_reason_while_others_run(llm):
    structured = {"json": {"enum": ["#", "~" * 40 + "#"]}}
    params = SamplingParams(structured_outputs=structured, n=8, temperature=50, seed=0, stop="#", max_tokens=60)
    with closing(outcomes(llm.engine, [llm.engine.prepare("Hello", params, stream=True)])) as arrivals:
        *results, last = (outcome for _, outcome in arrivals)
    assert isinstance(last, EngineError)
    assert {output.text for output in results[-1].outputs} > {'"'}
    assert not any(output.finish_reason for result in results for output in result.outputs)


@pytest.mark.parametrize(
    ("schema", "remedy"),
    [
        ({"name": "x", "strict": True, "schema": {"type": "boolean"}}, "give what is under 'schema'"),
        ({"ok": {"type": "boolean"}}, '"properties"'),
        ({"ok": "boolean"}, '"properties"'),
        ({"title": {"type": "string"}}, '"properties"'),
    ],
)
def test_a_schema_without_a_keyword_is_refused(llm, schema, remedy):
    with pytest.raises(RequestError, match=f"would allow anything; .*{remedy}"):
        generate(llm, {"json": schema})


def test_a_schema_of_notes_alone_allows_anything(llm):
    assert generate(llm, {"json": {"title": "Any", "examples": [1], "x-mine": 1}}, max_tokens=1).token_ids


def test_a_repeated_key_is_a_miss(llm):
    schema = {"type": "object", "patternProperties": {"^a$": {"const": 1}}}
    bias = {id: 50 for text, id in llm.get_tokenizer().get_vocab().items() if text in ('"', ",")}
    with pytest.raises(RequestError, match="the key 'a' is repeated"):
        generate(llm, {"json": schema | {"maxProperties": 2}}, logit_bias=bias)


@pytest.mark.parametrize("structured", [{"grammar": '\ufeffroot ::= "1"'}, {"json": '\ufeff{"const": 1}'}])
def test_a_byte_order_mark_is_dropped(llm, structured):
    assert generate(llm, structured).text == "1"


def test_a_pattern_may_name_a_unicode_class_by_one_letter(llm):
    output = generate(llm, {"json": {"type": "string", "pattern": r"^\pL[\pN]$"}})
    assert output.text[1].isalpha() and output.text[2].isnumeric()
