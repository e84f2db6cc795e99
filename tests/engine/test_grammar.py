import json
import random
import re

import llguidance
import pytest
from core_engine.config.sampling import StructuredOutputs
from core_engine.contracts.errors import RequestError
from core_engine.engine.structured.grammar import MAX_GRAMMAR_CHARACTERS, GrammarCompiler
from tokenizers import normalizers
from transformers import AutoTokenizer

from tests.engine.walks import allowed
from tests.tiny import SMOLLM2, VOCAB_SIZE, tiny_tokenizer

EOS = {0, 2}
PADDING = 100


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, len(tokenizer) + PADDING, EOS)


def random_text(grammar, tokenizer, seed):
    rng, token_ids = random.Random(seed), []
    while (token_id := rng.choice(allowed(grammar))) not in EOS:
        grammar.accept(token_id)
        token_ids.append(token_id)
    return tokenizer.decode(token_ids)


def feed(grammar, token_ids):
    for token_id in token_ids:
        grammar.accept(token_id)
    return grammar


@pytest.mark.parametrize("seed", range(3))
def test_any_allowed_path_fits_the_schema_and_ends(compiler, tokenizer, seed):
    properties = {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 3, "maximum": 90}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    person = json.loads(random_text(compiler.compile(StructuredOutputs(json=schema)), tokenizer, seed))
    assert list(person) == ["name", "age"] and len(person["name"]) <= 8 and 3 <= person["age"] <= 90


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        ({"regex": r"^[a-c]{2}/\d[\d]{2}$"}, r"[a-c]{2}/[0-9]{3}"),
        ({"choice": ['a "b" | c', "é😀\n"]}, 'a "b" \\| c|é😀\n'),
        ({"choice": [f"w{number}" for number in range(5000)]}, r"w\d+"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"json": '{"enum": [1, "two"]}'}, '1|"two"'),
    ],
)
def test_any_allowed_path_matches(compiler, tokenizer, structured, pattern):
    for seed in range(4):
        assert re.fullmatch(pattern, random_text(compiler.compile(StructuredOutputs(**structured)), tokenizer, seed))


def test_json_has_no_room_for_endless_whitespace(compiler, tokenizer):
    grammar = feed(compiler.compile(StructuredOutputs(json_object=True)), tokenizer.encode('{"a": '))
    assert not [token_id for token_id in allowed(grammar) if tokenizer.decode(token_id).isspace()]


def test_a_complete_text_allows_every_eos_and_nothing_else(compiler, tokenizer):
    grammar = feed(compiler.compile(StructuredOutputs(choice=["yes"])), tokenizer.encode("yes"))
    assert set(allowed(grammar)) == EOS


def test_the_mask_covers_a_padded_vocabulary_and_allows_none_of_the_padding(compiler, tokenizer):
    grammar = compiler.compile(StructuredOutputs(regex=".*"))
    assert len(grammar.mask()) == -(-(len(tokenizer) + PADDING) // 32)
    assert max(allowed(grammar)) < len(tokenizer)


@pytest.mark.parametrize("text", ["<|im_end|>", "a<|im_start|>b"])
def test_text_that_spells_a_special_token_is_written_as_text(compiler, tokenizer, text):
    assert random_text(compiler.compile(StructuredOutputs(choice=[text])), tokenizer, 0) == text


def test_text_is_written_as_given_where_the_tokenizer_would_normalize_it():
    tokenizer, text = tiny_tokenizer(), "cafe\u0301 \u212b."
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    grammar = GrammarCompiler(tokenizer, VOCAB_SIZE, [0]).compile(StructuredOutputs(choice=[text]))
    assert random_text(grammar, tokenizer, 0) == text


def test_a_special_token_is_allowed_only_where_the_grammar_names_one(compiler, tokenizer):
    start = tokenizer.convert_tokens_to_ids("<|im_start|>")
    assert start not in allowed(compiler.compile(StructuredOutputs(grammar='start: OTHER\nOTHER: ~"<a>"')))
    assert allowed(compiler.compile(StructuredOutputs(grammar="start: <|im_start|>"))) == [start]


def test_an_eos_that_is_also_text_cannot_end_the_output_early():
    tokenizer = tiny_tokenizer()
    stop, other = tokenizer.convert_tokens_to_ids([".", "!"])
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, [stop])
    assert allowed(compiler.compile(StructuredOutputs(regex="[.!]a"))) == [other]


def test_forks_go_their_own_ways(compiler, tokenizer):
    grammar = feed(compiler.compile(StructuredOutputs(regex="-(a1|b2)")), tokenizer.encode("-"))
    twin = feed(grammar.fork(), tokenizer.encode("b"))
    assert allowed(feed(grammar, tokenizer.encode("a"))) == tokenizer.encode("1")
    assert allowed(twin) == tokenizer.encode("2")


def test_a_repeated_grammar_is_compiled_once_and_starts_afresh(compiler, tokenizer, monkeypatch):
    structured = StructuredOutputs(regex="7=")
    assert allowed(feed(compiler.compile(structured), tokenizer.encode("7"))) == tokenizer.encode("=")
    monkeypatch.setattr(llguidance, "LLMatcher", None)
    assert allowed(compiler.compile(structured)) == tokenizer.encode("7")


def test_a_token_outside_the_grammar_is_an_error(compiler, tokenizer):
    with pytest.raises(RequestError, match="cannot be continued"):
        feed(compiler.compile(StructuredOutputs(regex="a+")), tokenizer.encode("b")).mask()


@pytest.mark.parametrize(
    ("structured", "message"),
    [
        ({"regex": "(a"}, "cannot be compiled"),
        ({"regex": "a\\"}, "ends inside an escape"),
        ({"regex": "\ud800"}, "cannot be read"),
        ({"json": {"const": "\ud800"}}, "cannot be"),
        ({"regex": "a" * MAX_GRAMMAR_CHARACTERS}, "the limit is"),
        ({"grammar": "start: missing"}, "missing"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "yes"}, "one or more strings"),
        ({"json": "{"}, "JSON schema"),
        ({"json": "[" * 100_000}, "JSON schema"),
        ({"json": '{"items":' * 65 + "{}" + "}" * 65}, "64 levels"),
    ],
)
def test_bad_grammars_are_refused(compiler, structured, message):
    with pytest.raises(RequestError, match=message):
        compiler.compile(StructuredOutputs(**structured))


def test_a_schema_cannot_name_a_file(compiler, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    with pytest.raises(RequestError, match="does not fetch"):
        compiler.compile(StructuredOutputs(json={"$ref": (tmp_path / "schema.json").as_uri()}))


def test_long_chains_of_references_do_not_overflow_the_stack(compiler, tokenizer):
    rules = "".join(f"r{number}:r{number + 1}\n" for number in range(12_000))
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(6000)}
    for structured in (
        StructuredOutputs(grammar=f'start: r0\n{rules}r12000: "1"'),
        StructuredOutputs(json={"$ref": "#/$defs/0", "$defs": {**links, "6000": {"const": 1}}}),
    ):
        assert allowed(compiler.compile(structured).fork()) == tokenizer.encode("1")
