"""What the engine needs to follow a reply: where its parts begin, and what each is held to."""

from collections.abc import Sequence
from dataclasses import dataclass

from core_engine.chat.constraints.calls import ReplyGrammar
from core_engine.chat.functions import Function
from core_engine.chat.replies.splitter import Part, Splitter
from core_engine.config.sampling import SamplingParams, StructuredOutputs


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    splitter: Splitter
    """As the prompt leaves it. Each reader takes a copy."""
    grammar: ReplyGrammar | None = None
    answer: StructuredOutputs | None = None
    """The grammar's rule `answer`."""
    lazy: bool = False
    """The grammar begins where the model opens a call. Otherwise it holds all but the reasoning."""
    closing_ids: tuple[int, ...] = ()
    """What ends the reasoning when its budget is spent."""
    end_ids: tuple[int, ...] = ()


@dataclass(kw_only=True)
class ReplyParams(SamplingParams):
    plan: ReplyPlan | None = None


def plan_reply(
    splitter: Splitter,
    functions: tuple[Function, ...],
    answer: StructuredOutputs | None,
    closing_ids: Sequence[int],
    *,
    several: bool,
    lazy: bool,
) -> ReplyPlan:
    syntax = splitter.syntax
    grammar = ReplyGrammar(
        syntax,
        functions,
        several,
        has_answer=answer is not None,
        may_reason=not lazy and splitter.part in (Part.START, Part.REASONING),
        in_answer=not splitter.fresh and splitter.part is Part.ANSWER,
        text_after=lazy and syntax.calls is not None and syntax.calls.text_after,
    )
    # With nothing around it, an answer is held as a plain prompt's is.
    is_bare = not (functions or grammar.may_reason or (answer and syntax.reasoning.answer))
    ends = syntax.calls.ends if syntax.calls else ()
    return ReplyPlan(
        splitter=splitter,
        grammar=None if is_bare else grammar,
        answer=None if is_bare else answer,
        lazy=lazy,
        closing_ids=tuple(closing_ids),
        end_ids=tuple(token.id for token in syntax.markers.tokens if token.spelling in ends),
    )
