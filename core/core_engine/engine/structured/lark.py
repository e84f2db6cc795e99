"""Every kind of structured output as Lark for llguidance, with the checks that its finished text must pass."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llguidance import regex_to_lark

from core_engine.config.sampling import StructuredOutputs
from core_engine.contracts.errors import RequestError
from core_engine.engine.structured import gbnf
from core_engine.schemas.enforced import grammar_schema
from core_engine.schemas.plain import Schema, plain_schema, prepared_schema

if TYPE_CHECKING:
    from core_engine.schemas.check import SchemaCheck

# Strings, comments and regexes are matched only to be passed over.
_PART = re.compile(
    r'"(?:\\.|[^"\\])*+"?|(?://|#).*|/(?:\\.|[^/\\])++/?|(?P<token><[^<>\s]++>)|(?P<json>%json\b\s*+)',
)


@dataclass(frozen=True)
class Lark:
    text: str
    checks: dict[str, SchemaCheck] = field(default_factory=dict)
    """For the JSON that each of the grammar's captures holds."""
    names_tokens: bool = False
    """Whether it asks for a special token, as in `<think>`."""
    marker_ids: tuple[int, ...] = ()
    """The special tokens that a reply's format may ask for."""


def source_of(structured: StructuredOutputs) -> str:
    """GBNF, or Lark whose schemas are as the client wrote them."""
    try:
        if structured.regex is not None:
            if (len(structured.regex) - len(str.rstrip(structured.regex, "\\"))) % 2:  # llguidance would drop it
                raise ValueError("the regex ends inside an escape")
            return f"start: /{regex_to_lark(structured.regex, use_ascii='d') or '(?:)'}/"  # \d is 0 to 9 alone
        if structured.choice is not None:
            choices = " | ".join(json.dumps(text) for text in structured.choice)
            if isinstance(structured.choice, str) or {*map(type, structured.choice)} != {str}:
                raise RequestError("choice must be a list of one or more strings")
            return f"start: CHOICE\nCHOICE: {choices}"
        if structured.grammar is not None:
            return str.encode(structured.grammar).decode("utf-8-sig")
        return f"start: %json {prepared_schema({'type': 'object'} if structured.json is None else structured.json)}"
    except RequestError:
        raise
    except (TypeError, ValueError) as error:
        raise RequestError(f"the structured output cannot be read: {error}") from error


def lark_of(source: str, compiles: Callable[[str], bool] | None = None) -> Lark:
    """With `compiles`, a keyword of a schema that llguidance refuses is left to the check."""
    if gbnf.is_gbnf(source):
        return Lark(gbnf.lark_of(source))
    remembered = compiles and functools.cache(compiles)
    checks: dict[str, SchemaCheck] = {}
    text, names_tokens, position = "", False, 0
    while part := _PART.search(source, position):
        if part["json"]:
            try:
                document, end = json.JSONDecoder().raw_decode(source, part.end())
                name = f"%json {len(checks)}"
                enforced, checks[name] = _split(document, remembered)
            except RequestError:
                raise
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(f"the JSON schema cannot be used: {error}") from error
            # A grammar of its own, because only a rule can capture.
            text += f'{source[position : part.start()]}%lark {{ start[capture="{name}"]: %json {enforced}\n}}'
            position = end
        else:
            names_tokens |= bool(part["token"])
            text += source[position : part.end()]
            position = part.end()
    return Lark(text + source[position:], checks, names_tokens)


def _split(document: Any, compiles: Callable[[str], bool] | None) -> tuple[str, SchemaCheck]:
    from core_engine.schemas.check import SchemaCheck

    def schema_compiles(part: Schema) -> bool:
        return compiles is None or compiles(f"start: %json {json.dumps(part)}")

    schema = plain_schema(document)
    check = SchemaCheck(schema)
    options = document.get("x-guidance", {}) if isinstance(document, dict) else {}
    # Lenient, for `minProperties` beside optional properties. The check has every keyword, whatever the options say.
    enforced = grammar_schema(schema, compiles and schema_compiles) | {"x-guidance": options | {"lenient": True}}
    return json.dumps(enforced), check
