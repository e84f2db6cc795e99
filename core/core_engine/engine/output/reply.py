"""Follows a chat reply as it is written, so that stops, the reasoning's budget and grammars apply where they should."""

from __future__ import annotations

from copy import copy

from core_engine.chat.events import Text
from core_engine.chat.formats.markers import tight
from core_engine.chat.plan import ReplyPlan
from core_engine.chat.replies.splitter import Part
from core_engine.engine.structured.masks import MaskStream


class Reply:
    def __init__(self, plan: ReplyPlan, budget: int | None, grammar: MaskStream | None) -> None:
        """`grammar` is at its start."""
        self.markers = plan.splitter.syntax.markers
        self.reasoning_tokens = 0
        self.answer_length = 0
        """How many characters at the end of the text are the answer's, which is where stop strings count."""
        self._plan, self._budget, self.grammar = plan, budget, grammar
        self._splitter = copy(plan.splitter)
        self._closing_tokens = 0
        self._has_text = False
        self._written = ""

    def fork(self) -> Reply:
        other = copy(self)
        other._splitter = copy(self._splitter)
        return other

    @property
    def is_watched(self) -> bool:
        """Whether any token may bring a constraint on the next."""
        return self.grammar is not None or self._budget is not None

    @property
    def in_calls(self) -> bool:
        return self._splitter.part is Part.CALLS

    @property
    def owes_more(self) -> bool:
        """A call or a structured answer must follow the reasoning, so the reply may not end in it."""
        return self._splitter.part is Part.REASONING and self.grammar is not None and not self._plan.lazy

    @property
    def forced_token(self) -> int | None:
        is_spent = self._budget is not None and self.reasoning_tokens >= self._budget
        closing = self._plan.closing_ids[self._closing_tokens :]
        return closing[0] if is_spent and closing and self._splitter.part is Part.REASONING else None

    def first_masks(self) -> MaskStream | None:
        if self.grammar and self.in_calls:  # a prefill has opened one
            return self.grammar.after(self.markers.pieces(tight(self._splitter.unread)))
        is_free = self._plan.lazy or self._splitter.part is Part.REASONING
        return self.grammar.fork() if self.grammar and not is_free else None

    def add(self, marked: str, width: int) -> Part | None:
        """Takes a token that adds `width` characters to the text. If it ends a part, gives that part."""
        if self._has_text and not self._splitter.syntax.calls:  # no other part can follow
            self.answer_length += width
            return None
        splitter, was_forced = self._splitter, self.forced_token is not None
        before = splitter.part
        self._written = "".join(one.text for one in splitter.feed(marked) if isinstance(one, Text))
        self._closing_tokens = self._closing_tokens + was_forced if splitter.part is Part.REASONING else 0
        self.reasoning_tokens += before is splitter.part is Part.REASONING and not was_forced
        if before is Part.CALLS or splitter.part is Part.REASONING:
            self.answer_length, splitter.unread = 0, "" if before is Part.CALLS else splitter.unread
        elif self._has_text:
            self.answer_length += width
        else:
            self._has_text = bool(self._written)
            self.answer_length = len(self._written) + len(self.markers.spelled(splitter.unread))
        return None if before is splitter.part else before

    def masks_after(self, left: Part, masks: MaskStream | None) -> MaskStream | None:
        """The masks that follow the token which ended a part. They are the same if the grammar goes on."""
        splitter, reasoning = self._splitter, self._splitter.syntax.reasoning
        if self.grammar is None or splitter.part is Part.REASONING:
            return masks if self.grammar is None else None
        if self._plan.lazy:
            read = tight(splitter.unread) if self.in_calls else None
        elif left is Part.REASONING:
            markup = reasoning.open.strip() + reasoning.close.strip() + reasoning.then * self.in_calls
            read = tight(self.markers.marked(markup) + self._written + splitter.unread)
        else:
            return masks
        return None if read is None else self.grammar.after(self.markers.pieces(read))
