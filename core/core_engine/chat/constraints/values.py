"""Lark for a function's arguments, in any of the syntaxes. They may come in any order, each once."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from core_engine.chat.formats.description import CallFormat
from core_engine.chat.formats.markers import Markers, quoted
from core_engine.schemas import patterns
from core_engine.schemas.branches import TYPES, Branch, Branches, as_schema
from core_engine.schemas.plain import JSON_OPTIONS, Schema

_MOST_IN_ANY_ORDER = 64
"""The bits in a rule's parameter."""
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ANY = "(?s:.)"
_PYTHON_ESCAPE = r"""\\[nrt'"\\]|\\u[0-9a-cA-CeEfF][0-9a-fA-F]{3}"""
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}


class Rules:
    """Equal definitions share a name, because tools repeat themselves."""

    def __init__(self) -> None:
        self.lines = [r"NEWLINES: /\n{1,2}/"]
        self._names: dict[str, str] = {}
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, body: str, *, terminal: bool = False, lazy: bool = False) -> str:
        if (rest := f"{'[lazy]' * lazy}: {body}") not in self._names:
            self._names[rest] = self.new_name().upper() if terminal else self.new_name()
            self.lines.append(self._names[rest] + rest)
        return self._names[rest]

    def choice(self, options: Iterable[str]) -> str:
        """Empty if there is none."""
        distinct = list(dict.fromkeys(filter(None, options)))
        return self.define(" | ".join(distinct)) if distinct else ""


class ArgumentGrammar:
    """An empty expression stands for a schema that nothing fits."""

    def __init__(self, rules: Rules, calls: CallFormat, markers: Markers, document: dict[str, Any]) -> None:
        self._rules, self._format, self._markers = rules, calls, markers
        self._branches = Branches(document)
        self._nested: dict[str, str] = {}

    def arguments(self) -> str:
        branches = [one for one in self._branches.of(self._branches.root) if one.get("type", "object") == "object"]
        if self._format.values != "json":
            separator = self._markers.lark(self._format.separator)
            return self._rules.choice(self._members(branch, self._argument, separator) for branch in branches)
        if all(one.keys() <= _OBJECT_KEYWORDS and one.get("additionalProperties") is False for one in branches):
            members = (self._members(branch, self._json_member, '"," " "?') for branch in branches)
            return self._rules.choice(f'"{{" {one} "}}"' for one in members if one)
        return self._json(self._branches.root)

    def _members(self, branch: Branch, write: Callable[[str, str | None, Schema], str], separator: str) -> str:
        """`write` takes Lark for a key, the key itself if it is a listed one, and the value's schema."""
        required = branch.get("required", ())
        keys = list(dict.fromkeys([*branch.get("properties", ()), *required]))
        listed = {key: write(quoted(key), key, self._branches.member(branch, key)) for key in keys}
        if not all(listed[key] for key in required):
            return ""
        listed = {key: member for key, member in listed.items() if member}
        kinds = [(patterns.whole(one), schema) for one, schema in branch.get("patternProperties", {}).items()]
        if not kinds and branch.get("additionalProperties", not keys):
            kinds = [(".+", branch.get("additionalProperties", True))]
        taken = f" & ~({' | '.join(map(quoted, keys))})" if keys else ""
        others = self._rules.choice(
            write(self._rules.define(rf"/[\w.-]+/ & {_regex(pattern)}{taken}", terminal=True), None, schema)
            for pattern, schema in kinds
        )
        return self._in_any_order(listed, required, others, separator)

    def _in_any_order(self, listed: dict[str, str], required: Iterable[str], others: str, separator: str) -> str:
        """A model that means its arguments in another order than the schema's would else lose the optional ones."""
        if not listed and not others:
            return '""'
        # Past the limit, the last members share a bit, and keep their order.
        members, needed = list(listed.values()), [key in required for key in listed]
        while len(members) > _MOST_IN_ANY_ORDER:
            (one, other), (needs_one, needs_other) = members[-2:], needed[-2:]
            options = [f"{one} {separator} {other}", "" if needs_other else one, "" if needs_one else other]
            members[-2:], needed[-2:] = [self._rules.choice(options)], [needs_one or needs_other]
        order = sorted(range(len(members)), key=lambda number: not needed[number])
        member, rest, count = self._rules.new_name(), self._rules.new_name(), sum(needed)
        options = [f"{members[old]} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, old in enumerate(order)]
        options += [f"{others} {rest}::_"] if others else []
        has_more = "" if others else f" %if not(is_ones([0:{len(members)}]))"
        may_end = f" %if is_ones([0:{count}])" if count else ""
        self._rules.lines.append(f"{member}::_ : " + "\n | ".join(options))
        self._rules.lines.append(f'{rest}::_ : {separator} {member}::_{has_more}\n | ""{may_end}')
        return self._rules.define(f"{member}::0x0" if count else f'{member}::0x0 | ""')

    def _json_member(self, _: str, key: str | None, schema: Schema) -> str:
        return f'{quoted(quoted(key or "") + ":")} " "? {self._json(schema)}' if self._branches.of(schema) else ""

    def _argument(self, key: str, _: str | None, schema: Schema) -> str:
        lead, _, end = self._format.argument.partition("{value}")
        branches = self._typed(schema)
        if self._format.values != "raw":
            value = self._python(branches) if self._format.values == "python" else self._quoted(schema)
            return value and self._rules.define(
                f"{self._markers.lark(lead, key=key)} {value} {self._markers.lark(end)}"
            )

        closer, padding = self._markers.marked(end.rstrip()), lead[len(lead.rstrip()) :]
        others = [branch for branch in branches if branch["type"] != "string"]
        # The lexer never goes back, so a word that a string could begin with is an option of the string's lexeme.
        words = [] if "{is_string}" in lead else [word for branch in others for word in _words(branch)]
        strings = [self._raw(branch, closer, words) for branch in branches if branch["type"] == "string"]
        literals = [f"{self._literal(branch)} {self._markers.literal(closer)}" for branch in others]
        options = [
            f"{self._markers.lark(lead.rstrip(), key=key, is_string=quoted(flag))} {self._markers.literal(padding)} "
            f"{self._rules.choice(values)} {self._markers.lark(end[len(end.rstrip()) :])}"
            for flag, values in (("true", strings), ("false", literals))
            if values
        ]
        return self._rules.choice(options)

    def _python(self, branches: list[Branch]) -> str:
        """JSON, and strings between either of Python's quotes."""
        options = []
        for branch in branches:
            texts = {}
            if branch["type"] == "string" and not branch.keys() & {"enum", "patterns"}:
                texts = {mark: rf"/([^{mark}\\]|{_PYTHON_ESCAPE}){_count(branch, 'Length')}/" for mark in "'\""}
            else:
                options.append(self._literal(branch))
                if branch["type"] == "string":
                    texts = {"'": self._text(branch) + r" & /[^'\\]*/"}
            options += [
                self._rules.define(f"{quoted(mark)} ({text}) {quoted(mark)}", terminal=True)
                for mark, text in texts.items()
            ]
        return self._rules.choice(options)

    def _quoted(self, schema: Schema) -> str:
        """JSON's structure, but for bare keys and strings that stand between markers."""
        if not (branches := self._typed(schema)):
            return ""
        if (key := json.dumps(schema)) not in self._nested:
            name = self._nested[key] = self._rules.new_name()
            options = list(filter(None, map(self._quoted_branch, branches)))
            self._rules.lines.append(f"{name}: {' | '.join(options) or name}")
        return self._nested[key]

    def _quoted_branch(self, branch: Branch) -> str:
        quote = self._markers.marked(self._format.quote)
        if branch["type"] == "string":
            return f"{self._markers.literal(quote)} {self._raw(branch, quote, [])}"
        if branch["type"] not in ("object", "array"):
            return self._literal(branch)
        if "enum" in branch:
            return self._rules.choice(self._quoted(_exactly(value)) for value in branch["enum"])
        if branch["type"] == "array":
            return self._quoted_array(branch)

        def member(key: str, listed: str | None, schema: Schema) -> str:
            if listed is not None and not re.fullmatch(r"[^\s:,{}'\"][^:,{}]*", listed):  # it cannot stand bare
                key = f"{self._markers.literal(quote)} {self._markers.literal(listed + quote)}"
            return (value := self._quoted(schema)) and f'{key} ":" {value}'

        return (members := self._members(branch, member, '","')) and f'"{{" {members} "}}"'

    def _quoted_array(self, branch: Branch) -> str:
        low, high = branch.get("minItems", 0), branch.get("maxItems")
        first = [self._quoted(schema) for schema in branch.get("prefixItems", ())]
        later = self._quoted(branch.get("items", True))
        first = (first or [later])[:high]
        if "" in first:
            first, later = first[: first.index("")], ""
        items = ""
        if first and later and (high is None or high > len(first)):
            items = f'("," {later}){{{max(0, low - len(first))},{"" if high is None else high - len(first)}}}'
        elif low > len(first):
            return ""
        for place, item in reversed(list(enumerate(first))):
            comma = '"," ' if place else ""
            items = self._rules.define(f"{comma}{item} {items}") + "?" * (place >= low)
        return f'"[" {items} "]"'

    def _raw(self, branch: Branch, closer: str, words: list[str]) -> str:
        """A string with no escapes, or one of the words, and what ends it."""
        first, *rest = self._markers.pieces(closer)
        spelled = self._markers.spelled(closer)
        if isinstance(first, str):  # the text and its end are one lexeme, or the text would swallow its end
            options = " | ".join([self._before(spelled, branch), *map(quoted, words)])
            lexeme = self._rules.define(f"({options}) {quoted(first)}", terminal=True)
            return f"{self._rules.define(lexeme, lazy=not rest)} {self._markers.literal(closer[len(first) :])}"
        if not any(branch.get("enum", [1])) or branch.get("maxLength") == 0:
            return self._markers.literal(closer)
        may_be_empty = not branch.get("minLength") and "" in branch.get("enum", [""])
        may_be_empty &= all(one.search("") for one in patterns.compiled(branch.get("patterns", ())).values())
        filled = branch | {"minLength": branch.get("minLength") or 1}  # a lexeme must not be empty
        # llguidance takes a token that does not look special for text as well.
        text = self._text(filled) if re.fullmatch("<.+>", spelled) else self._before(spelled, filled)
        return f"{self._rules.define(text, terminal=True)}{'?' * may_be_empty} {self._markers.literal(closer)}"

    def _before(self, closer: str, branch: Branch) -> str:
        """Text that holds no closer where it could not end. To exclude one from long text overwhelms the lexer."""
        without = f" & ~(/{_ANY}*/ {quoted(closer)} /{_ANY}*/)"
        low, high = branch.get("minLength", 0), branch.get("maxLength")
        head = low + len(closer)
        if branch.keys() & {"enum", "patterns"} or (low and high is not None and high <= head):
            return f"({self._text(branch)}{without})"
        if not low:
            return self._text(branch)
        tail = f"/{_ANY}{{0,{'' if high is None else high - head}}}/"
        return f"(/{_ANY}{{{low},{head}}}/{without}) | (/{_ANY}{{{head}}}/{without}) {tail}"

    @staticmethod
    def _text(branch: Branch) -> str:
        terms = [
            f"/{_ANY}{_count(branch, 'Length')}/",
            *(_regex(patterns.whole(p)) for p in branch.get("patterns", ())),
        ]
        return " & ".join([*terms, f"({' | '.join(map(quoted, branch['enum']))})"] if "enum" in branch else terms)

    def _literal(self, branch: Branch) -> str:
        """JSON, or one of Python's three constants, which many templates write."""
        if branch["type"] not in ("boolean", "null"):
            return self._json(as_schema(branch))
        return self._rules.choice(map(quoted, _words(branch)))

    def _json(self, schema: Schema) -> str:
        document = self._branches.document(schema) | {"x-guidance": JSON_OPTIONS | {"lenient": True}}
        return self._rules.define(f"%json {json.dumps(document)}")

    def _typed(self, schema: Schema) -> list[Branch]:
        branches = self._branches.of(schema)
        return [one | {"type": kind} for one in branches for kind in ([one["type"]] if "type" in one else TYPES)]


def _words(branch: Branch) -> list[str]:
    constants: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    values = branch.get("enum", constants[branch["type"]]) if branch["type"] in constants else []
    return [word for value in values for word in _WORDS[value]]


def _count(branch: Branch, thing: str) -> str:
    return f"{{{branch.get(f'min{thing}', 0)},{branch.get(f'max{thing}', '')}}}"


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, use_ascii='') or '(?:)'}/"


def _exactly(value: Any) -> Schema:
    if isinstance(value, dict):
        members = {key: _exactly(member) for key, member in value.items()}
        return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(_exactly, value)), "items": False, "minItems": len(value)}
    return {"const": value}
