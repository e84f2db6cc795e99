import datetime
import enum
import ipaddress
import json
import re
import uuid
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from core_engine import LLM, SamplingParams
from core_engine.contracts.errors import RequestError
from pydantic import BaseModel, Field, TypeAdapter, confloat, conint, constr

from tests.engine.walks import can_write, random_texts, tokenizer
from tests.tiny import tiny_checkpoint

Colour = enum.Enum("Colour", {name: name for name in ("red", "green", "blue")})
Level = enum.IntEnum("Level", ["low", "high"])


class Leaf(BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel, extra="forbid"):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", Field(discriminator="kind", description="What it holds")]


NAMED = "UUID1 UUID4 UUID7 SecretStr HttpUrl IPvAnyAddress IPvAnyInterface AwareDatetime Base64Bytes Base64UrlBytes"
ENFORCED = {name: getattr(pydantic, name) for name in NAMED.split()} | {
    **{kind.__name__: kind for kind in (Path, bytes, uuid.UUID, ipaddress.IPv6Address, ipaddress.IPv4Interface)},
    **{kind.__name__: kind for kind in (datetime.date, datetime.time, datetime.timedelta)},
    "set of an enum": set[Colour],
    "tuple": tuple[int, bool],
    "keys by pattern": dict[constr(pattern="^[a-c]+$"), bool],
    "keys by length": dict[constr(min_length=2, max_length=3), bool],
    "keys by both": dict[constr(pattern="^[a-c]+$", max_length=2), bool],
    "keys by format": dict[pydantic.UUID4, bool],
    "keys of an enum": dict[Colour, bool],
    "keys of an IntEnum": Annotated[dict[Level, bool], Field(min_length=1)],
    "discriminated union": Annotated[Leaf | Branch, Field(discriminator="kind")],
    "int64": conint(ge=-(2**63), le=2**63 - 1),
    "uint64": conint(ge=0, le=2**64 - 1),
    "cents": confloat(ge=0, le=5, multiple_of=0.01),
}
CHECKED = {
    "set": set[conint(ge=0, le=5)],
    "network": ipaddress.IPv4Network,
    "url": pydantic.AnyUrl,
    "regex": re.Pattern,
    "fraction": Fraction,
    "float64": confloat(ge=-1e308, le=1e308),
}
SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


@pytest.mark.parametrize("name", ENFORCED)
def test_every_path_through_a_pydantic_type_validates(name):
    adapter = TypeAdapter(ENFORCED[name])
    texts, errors = random_texts(12, json=adapter.json_schema())
    assert len(texts) > 6 and all(re.search("the key .* is repeated", error) for error in errors), errors
    for text in texts:
        adapter.validate_json(text)


@pytest.mark.parametrize("name", CHECKED)
def test_a_path_that_would_not_validate_fails(name):
    adapter = TypeAdapter(CHECKED[name])
    texts, errors = random_texts(12, json=adapter.json_schema())
    assert texts and all("does not fit its JSON schema" in error for error in errors)
    for text in texts:
        adapter.validate_json(text)


def string(**keywords):
    return {"type": "string", **keywords}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "format": "int64"}, [2**63 - 1, -(2**62)], [2**63]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, [0.5], [0]),
        ({"type": "number", "multipleOf": 0.01}, [0.07, 19.99], [0.001]),
        ({"items": [{"type": "boolean"}], "additionalItems": {"type": "null"}}, [[True, None]], [[True, True]]),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [{"const": 1}]}, [[1]], [[2]]),
        ({"properties": {"a": {"enum": [1]}, "b": {"$ref": "#/properties/a"}}}, [{"b": 1}], [{"b": 2}]),
        ({"$id": "urn:a", "items": {"$ref": "#b"}, "$defs": {"b": {"$anchor": "b", "const": 1}}}, [[1]], [[2]]),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, [None], [1]),
        ({"properties": {"format": {"const": {"$ref": "x"}}}}, [{"format": {"$ref": "x"}}], [{"format": 1}]),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
        (string(format="date"), ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        (string(format="date-time"), ["2024-01-31T23:59:59.5+01:00"], ["2024-01-31T23:59:60Z"]),
        (string(format="email"), ["a.b+c@my-host.org"], ["a@b", "a..b@c.org"]),
        (string(format="uri"), ["https://a.org:8080/b?c=d#e", "mailto:a@b.org", "file:///a"], ["http://", "a b"]),
        (string(format="cuid", pattern="^c[0-9a-z]{2}$"), ["c1a"], ["d1a"]),
        (string(contentEncoding="base64"), ["YQ=="], ["YQ="]),
        (string(pattern=r"^(?=.*\d)(?=.*[A-Z])\w{2,4}$"), ["aB1"], ["ab1", "aBc", "éB1"]),
        (string(pattern=r"^a\-\_\ \<\é[\w-.[][^]\u{1F600}{$"), ["a-_ <é[\n😀{"], ["a-_ <é,\n😀{"]),
    ],
)
def test_the_grammar_enforces_what_it_can(schema, good, bad):
    assert [value for value in good + bad if can_write(json.dumps(value, ensure_ascii=False), json=schema)] == good


@pytest.mark.parametrize(
    ("schema", "good", "bad", "keyword"),
    [
        (SET, [1, 2], [1, 2, 1], "uniqueItems"),
        ({**SET, "x-guidance": {"lenient": True}}, [1], [1, 1], "uniqueItems"),
        ({"uniqueItems": True}, [1, True, [1]], [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}], "uniqueItems"),
        ({"oneOf": [{"maxItems": 2}, {"minItems": 2}], "x-guidance": {"coerce_one_of": True}}, [1], [1, 2], "oneOf"),
        ({"items": {"enum": [1, 2**60 + 1]}}, [1, 2**60 + 1], [2**60], "enum"),
        (string(format="jwt"), "eyJhbGciOiJub25lIn0.e30.", "eyJa.e30.", "format"),
        ({"not": {"const": "a"}}, "b", "a", "not"),
        ({"contains": {"const": 1}}, [2, 1], [2], "contains"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"c": 1}, {"a": 1}, "required"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}, "required"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}, "maxProperties"),
        ({"patternProperties": {"a": {"minimum": 1}, "b": {"maximum": 2}}}, {"ab": 2}, {"ab": 3}, "maximum"),
        ({"propertyNames": {"pattern": "^(?!x)"}}, {"a": 1}, {"x": 1}, "pattern"),
        ({"items": {"type": "number", "multipleOf": 0.07}}, [0.21], [0.2], "multipleOf"),
        ({"items": {"type": "integer", "minimum": 10**20}}, [10**20], [1], "minimum"),
        (string(pattern=r"^(?!.*\.\.)[a.]+$"), "a.a", "a..a", "pattern"),
        (string(pattern=r"^(a|b)\1$"), "aa", "aa\n", "pattern"),
        (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-1.50", "-.", "pattern"),
        (string(pattern=r"\bcat\b"), "a cat", "cats", "pattern"),
        (TypeAdapter(pydantic.Json[list[int]]).json_schema(), "[1]", "[true]", "type"),
    ],
)
def test_the_rest_is_checked_on_the_finished_text(schema, good, bad, keyword):
    assert can_write(json.dumps(good), json=schema)
    with pytest.raises(RequestError, match=f"does not fit its JSON schema: {keyword} fails at"):
        can_write(json.dumps(bad), json=schema)


def test_a_number_that_misses_may_go_on_but_not_end():
    schema = {"type": "integer", "not": {"const": 1}}
    assert can_write("12", json=schema) and not can_write("1", json=schema)


def test_each_schema_inside_lark_is_checked():
    lenient = json.dumps({**SET, "x-guidance": {"lenient": True}})
    grammar = f'start: "%json {{" /%json/ (item ";")~2 // %json\nitem: %json {lenient}'
    assert can_write("%json {%json[1];[1, 2];", grammar=grammar)
    with pytest.raises(RequestError, match="uniqueItems"):
        can_write("%json {%json[1, 1];[1];", grammar=grammar)


def test_a_recursive_union_is_checked_in_time():
    members = [{"type": "array", "items": {"$ref": "#"}, "minItems": 2}, {"type": "array", "items": {"$ref": "#"}}]
    assert can_write("[" * 30 + "]" * 30, json={"anyOf": members})


@pytest.mark.parametrize("keyword", ["pattern", "patternProperties"])
def test_a_pattern_that_backtracks_without_end_fails_its_request(keyword, monkeypatch):
    monkeypatch.setattr("core_engine.schemas.check.CHECK_SECONDS", 0.05)
    pattern, text = "^(?!(a|aa)+$)", "a" * 80 + "!"
    schema, value = (pattern, text) if keyword == "pattern" else ({pattern: {}}, {text: 1})
    with pytest.raises(RequestError, match="took over"):
        can_write(json.dumps(value), json={keyword: schema})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (string(format="colour"), "format 'colour' is unknown"),
        ({**string(format="colour"), "x-guidance": {"lenient": True}}, "format 'colour' is unknown"),
        (string(pattern="(a"), "cannot be read"),
        (string(pattern="((a{999}){999}){999}"), "repetitions"),
        ({"not": {"$ref": "other.json"}}, "does not fetch"),
        ({"$ref": "#/$defs/missing"}, "names nothing"),
        ({"$ref": "#"}, "only to itself"),
        ({"$dynamicRef": "#a"}, "dynamicRef is not supported"),
        ({"unevaluatedProperties": False, "patternProperties": {"a": {}}}, "unevaluatedProperties"),
        ({"minimum": "1"}, "minimum cannot be '1'"),
        ({"type": "text"}, "type cannot be 'text'"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
)
def test_a_schema_that_cannot_be_held_to_is_refused_before_any_text(schema, message):
    with pytest.raises(RequestError, match=message):
        random_texts(0, json=schema)


def test_a_miss_fails_its_request_unless_the_text_was_cut_short(tmp_path):
    def generate(schema, max_tokens):
        params = SamplingParams(structured_outputs={"json": schema}, max_tokens=max_tokens, seed=0)
        return llm.generate("Hello", params)[0].outputs[0]

    repeated = {"const": [1, 1], "uniqueItems": True, "x-guidance": {"item_separator": ","}}
    with LLM(tiny_checkpoint(tmp_path), kv_cache_memory_bytes=2**22) as llm:
        with pytest.raises(RequestError, match="uniqueItems"):
            generate(repeated, 50)
        last = generate(repeated, len(tokenizer().encode("[1,1]", add_special_tokens=False)))
        assert (last.text, last.finish_reason) == ("[1,1]", "length")
        adapter = TypeAdapter(tuple[pydantic.UUID4, set[Colour]])
        assert adapter.validate_json(generate(adapter.json_schema(), 200).text)[0].version == 4
