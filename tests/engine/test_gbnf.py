import json
import re

import pytest
from core_engine.contracts.errors import RequestError
from core_engine.engine.structured.grammar import MAX_GRAMMAR_CHARACTERS

from tests.engine.walks import can_write, random_texts

SUMS = r"""
# A line ends with a character that a gap may also hold.
root ::= (sum "\n")+
sum  ::= atom ("+" atom)*
atom ::= [0-9]+ gap | "(" sum ")" gap
gap  ::= [ \n]*
"""
LISTS = r"""
root ::= "[" ( item
               ("," item){0,2} )? "]"  # comment
item ::= root | "\"" [^"\\\x00-\x1f]{0,3} "\"" |
    "null"
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no"', ["yes", "no"], ["", "yesno"]),
        (SUMS, ["1+2\n", "(1 +(22))\n3 \n\n"], ["1+2", "(1\n"]),
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat"]),
        ('root ::= "a" "b" "c" | "ab" "d" | "(" root ")"', ["abc", "(abd)"], ["ab"]),
        (r'root ::= "\u00e9a\U0001F600\x41\[\\u0041" [\u0100-\u0102]', ["éa😀A[\\u0041ā"], ["éa😀A[Aā"]),
        ("root ::= . .", ["\né"], ["a"]),
        (r"root ::= [a&&b~~/[\]^\-]+ [+--] [*-]", ["a&~/[]^-,-"], ["c+*"]),
        ('root ::= "a"{2,} "b"{0} "c"{1,2} ("d" | )', ["aac", "aaaccd"], ["ac", "aabc"]),
        ('root ::= start a-b aB 1\nstart ::= "s"\na-b ::= "-"\naB ::= "B"\n1 ::= "1"', ["s-B1"], ["s"]),
        ('# start: here\r\nroot ::= "\nstart: %json {} /"\r\n', ["\nstart: %json {} /"], [""]),
        ('root ::= root "a" | ""', ["", "aaa"], ["b"]),
    ],
)
def test_gbnf_allows_its_language_and_nothing_else(grammar, good, bad):
    assert [text for text in good + bad if can_write(text, grammar=grammar)] == good


def test_any_path_through_recursive_gbnf_is_in_its_language():
    texts, errors = random_texts(10, grammar=LISTS)
    assert len(texts) == 10 and not errors and all(isinstance(json.loads(text), list) for text in texts)


@pytest.mark.parametrize("grammar", ['start: "a ::= b"', '// root ::= "x"\nstart: /a ::= b/', 'x: "a ::= b"\nstart: x'])
def test_lark_that_holds_the_sign_of_gbnf_is_lark(grammar):
    assert can_write("a ::= b", grammar=grammar)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('answer ::= "a"', "no rule named 'root'"),
        ("root ::= missing", "no rule named 'missing'"),
        ('root ::= "a"\nb ::= ("b"', "Expected ')' at line 2"),
        ('root ::= "a', "Unexpected end"),
        ('root ::= "\\', "ends inside an escape"),
        ('root ::= "a"{3,2}', "ends below its start"),
        ("root ::= [z-a]", "range"),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "nested too deeply"),
        ('root ::= "a"' + " " * MAX_GRAMMAR_CHARACTERS, "the limit is"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_gbnf_is_refused_with_the_cause_and_prints_nothing(grammar, message, capfd):
    with pytest.raises(RequestError, match=re.escape(message)):
        can_write("a", grammar=grammar)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("last", ['"1"', '"1" | "(" root'])
def test_a_long_chain_of_rules_does_not_overflow_the_stack(last):
    rules = "".join(f"r{number}::=r{number + 1}\n" for number in range(5000))
    assert can_write("1", grammar=f"root ::= r0\n{rules}r5000 ::= {last}")
