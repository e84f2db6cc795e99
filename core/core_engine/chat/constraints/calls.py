"""The grammar of a reply, in the model's own format."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from core_engine.chat.constraints.values import ArgumentGrammar, Rules
from core_engine.chat.formats.markers import quoted
from core_engine.chat.formats.syntax import Syntax
from core_engine.chat.functions import ANY_OBJECT, Function
from core_engine.contracts.errors import RequestError
from core_engine.schemas.enforced import grammar_schema
from core_engine.schemas.plain import Schema, plain_schema

Compiles = Callable[[str], bool]


@dataclass(frozen=True)
class ReplyGrammar:
    """Calls or an answer, whichever it has. The engine writes it out beside the step loop, and caches it."""

    syntax: Syntax
    functions: tuple[Function, ...] = ()
    several: bool = True
    has_answer: bool = False
    """The engine defines the rule `answer`."""
    may_reason: bool = False
    """It may begin with reasoning. The engine leaves out what stands between the two markers."""
    in_answer: bool = False
    """The prompt has begun the answer."""
    text_after: bool = False

    def lark(self, compiles: Compiles | None = None) -> str:
        """With `compiles`, what llguidance refuses of a schema is left out."""
        rules, reasoning, lark = Rules(), self.syntax.reasoning, self.syntax.markers.lark
        answer = f"{'' if self.in_answer else lark(reasoning.answer)} answer" if self.has_answer else ""
        start = rules.choice([self._calls(rules, self.functions, compiles) if self.functions else "", answer])
        if self.may_reason:
            opened, closed = (lark(marker.strip()) for marker in (reasoning.open, reasoning.close))
            # With nothing optional between the markers, llguidance would force a token that spans the two.
            start = f"{start} | NEWLINES? {opened} NEWLINES? {closed} NEWLINES? {lark(reasoning.then)} {start}"
        return "\n".join([f"start: {start}", *rules.lines])

    def _calls(self, rules: Rules, functions: tuple[Function, ...], compiles: Compiles | None) -> str:
        calls, lark = self.syntax.calls, self.syntax.markers.lark
        assert calls
        options = []
        for function in functions:
            arguments = self._arguments(rules, function, compiles)
            for head, _, tail in (call.partition("{arguments}") for call in calls.call):
                options.append(f"{lark(head, name=quoted(function.name))} {arguments} {lark(tail)}")
        call = rules.choice(options)
        more = f"({lark(calls.between)} {call})*" if self.several and calls.parallel else ""
        ends = rules.choice(f"<[{token.id}]>" for token in self.syntax.markers.tokens if token.spelling in calls.ends)
        before = rules.choice(map(lark, calls.before))
        rest = "NEWLINES"
        if self.text_after:  # it holds no start of a call, which nothing would check
            starts = {quoted(opener.strip()[:2]) for opener in calls.opener}
            rest = rules.define(f"/(?s:.)+/ & ~(/(?s:.)*/ ({' | '.join(sorted(starts))}) /(?s:.)*/)", terminal=True)
        return f"{before} {call} {more} {lark(calls.after)} {rest}? {ends and f'{ends}?'}"

    def _arguments(self, rules: Rules, function: Function, compiles: Compiles | None) -> str:
        def written(rules: Rules, document: dict[str, Schema]) -> str:
            assert self.syntax.calls
            return ArgumentGrammar(rules, self.syntax.calls, self.syntax.markers, document).arguments()

        def works(document: dict[str, Schema]) -> bool:
            start = written(trial := Rules(), document)
            return bool(start) and (compiles is None or compiles("\n".join([f"start: {start}", *trial.lines])))

        def part_compiles(part: Schema) -> bool:
            return compiles is None or compiles(f"start: %json {json.dumps(part)}")

        for document in (
            lambda: grammar_schema(function.schema),
            lambda: grammar_schema(function.schema, part_compiles),
            *([] if function.strict else [lambda: grammar_schema(plain_schema(ANY_OBJECT))]),
        ):
            if works(made := document()):
                return written(rules, made)
        raise RequestError(f"the parameters of {function.name!r} cannot be enforced: no arguments fit their schema")
