"""One continuation of a prompt: its tokens, text and logprobs, and whether it has ended."""

from __future__ import annotations

from copy import copy
from itertools import groupby

from core_engine.chat.events import ReplyNotes
from core_engine.contracts.step import IntArray, Scores
from core_engine.engine.output.reply import Reply
from core_engine.engine.output.text import Detokenizer, TextStream
from core_engine.engine.outputs import CompletionOutput, Logprob
from core_engine.engine.request import Request
from core_engine.engine.structured.grammar import mask_of
from core_engine.engine.structured.masks import MaskStream


def logprob_table(scores: Scores, detokenizer: Detokenizer | None) -> dict[int, Logprob]:
    return {
        score.token_id: Logprob(
            score.logprob, score.rank, detokenizer.token_text(score.token_id) if detokenizer else None
        )
        for score in (scores.token, *scores.top)
    }


class Completion:
    def __init__(self, request: Request, detokenizer: Detokenizer, masks: MaskStream | None) -> None:
        self.token_ids: list[int] = []
        self.logprobs: list[dict[int, Logprob]] = []
        self.cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.markers: tuple[tuple[int, int, int], ...] = ()
        self.masks, self.reply = masks, None
        if request.plan:
            grammar = masks if request.grammar[1] else None
            self.reply = Reply(request.plan, request.params.thinking_token_budget, grammar)
            self.masks = self.reply.first_masks() if grammar else masks
        self._is_cut_short = False
        self._settled = 0
        self._request = request
        self._detokenizer = detokenizer if request.params.detokenize else None
        self._stream = TextStream(detokenizer, request.params.skip_special_tokens)
        # Where nobody reads the text before the end, it is decoded then, at once.
        self._text_as_it_goes = request.params.detokenize and (
            request.stream or bool(request.params.stop) or bool(self.reply and self.reply.is_watched)
        )
        if self._detokenizer:
            self._stream.follow(request.prompt_token_ids)

    def fork(self) -> Completion:
        other = copy(self)
        other.token_ids, other.logprobs, other._stream = self.token_ids.copy(), self.logprobs.copy(), copy(self._stream)
        other.masks = self.masks and self.masks.fork()
        other.reply = self.reply and self.reply.fork()
        return other

    @property
    def is_held(self) -> bool:
        """Whether only some tokens may come next."""
        return self.masks is not None or (self.reply is not None and self.reply.forced_token is not None)

    @property
    def constraints(self) -> tuple[MaskStream | None, int | None, bool]:
        """Draws that were prepared for later tokens hold only while this stays the same."""
        return self.masks, self.reply.forced_token if self.reply else None, bool(self.reply and self.reply.in_calls)

    def allowed(self) -> IntArray | None:
        if self.masks:
            return self.masks.mask()
        forced = self.reply.forced_token if self.reply else None
        return self._request.allowed if forced is None else mask_of([forced], -(-self._request.vocab_size // 32))

    def must_go_on(self, position: int) -> bool:
        if self.reply and self.reply.in_calls and self.masks:  # the grammar says where they end
            return False
        return position < self._request.params.min_tokens or bool(self.reply and self.reply.owes_more)

    def append(self, token_id: int, scores: Scores | None) -> None:
        request, params = self._request, self._request.params
        self.token_ids.append(token_id)
        if scores is not None:
            self.cumulative_logprob += scores.token.logprob
            if params.logprobs is not None:
                self.logprobs.append(logprob_table(scores, self._detokenizer))

        checked, reply = len(self._stream.text), self.reply
        if self._text_as_it_goes and self._has_text(token_id):
            self._add_text(token_id)
        left = reply.add(*self._piece(token_id, checked)) if reply and token_id not in request.stop_ids else None
        if stop := self._stop(token_id, checked):
            start, self.stop_reason = stop
            self._is_cut_short = self._cuts_answer(start >= checked)
            self._stream.text = self._stream.text[: start + len(self.stop_reason) * params.include_stop_str_in_output]
            self.finish_reason = "stop"
        elif token_id in request.stop_ids:
            self.finish("stop")
            self.stop_reason = None if token_id in request.eos_token_ids else token_id
            self._is_cut_short = self.stop_reason is not None and self._cuts_answer(True)
        elif len(self.token_ids) >= request.max_tokens:
            self.finish("length")
        elif reply and left and (masks := reply.masks_after(left, self.masks)) is not self.masks:
            self.masks = masks
        elif token_id in request.ignored_eos_ids and reply and reply.in_calls:  # their grammar has ended
            self.masks = None
        elif self.masks:
            self.masks.accept(token_id)

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        if self._detokenizer and not self._text_as_it_goes:
            markers = self.reply.markers.by_id if self.reply else {}
            for are_markers, run in groupby(filter(self._has_text, self.token_ids), markers.__contains__):
                if are_markers:
                    for token_id in run:
                        self._add_text(token_id)
                else:
                    self._stream.add_all(list(run))
        if self._stream.pending:
            self._stream.flush()

    def _add_text(self, token_id: int) -> None:
        stream = self._stream
        if not self.reply or token_id not in self.reply.markers.by_id:
            stream.add(token_id)
            return
        stream.flush()
        start = len(stream.text)
        stream.add(token_id)
        self.markers += ((start, len(stream.text), token_id),)

    def _piece(self, token_id: int, checked: int) -> tuple[str, int]:
        """The token as marked text, and how much it added to the text."""
        assert self.reply
        new = self._stream.text[checked:] if self._text_as_it_goes else self._stream.detokenizer.token_text(token_id)
        return self.reply.markers.by_id.get(token_id, new), len(new)

    def _stop(self, token_id: int, checked: int) -> tuple[int, str] | None:
        """The stop string that this token completes, and where it starts. In a chat only the answer has one."""
        request, text, reply = self._request, self._stream.text, self.reply
        if not request.stops or len(self.token_ids) <= request.params.min_tokens:
            return None
        is_markup = reply and token_id in reply.markers.by_id and not reply.answer_length
        if token_id in request.stop_tokens and token_id not in request.stop_ids and not is_markup:
            return checked, request.stop_tokens[token_id]
        return request.stops.find(text, checked, max(0, len(text) - reply.answer_length) if reply else 0)

    def _cuts_answer(self, is_after_it: bool) -> bool:
        """Whether a stop falls inside an answer that a reply's grammar holds. `StopCheck` sees to other grammars."""
        if not (self.reply and self.masks and self._request.grammar[1]) or self.reply.in_calls:
            return False
        mask = self.masks.mask()
        return not (is_after_it and any(mask[id // 32] >> id % 32 & 1 for id in self._request.eos_token_ids))

    def _has_text(self, token_id: int) -> bool:
        return self._request.params.include_stop_str_in_output or token_id not in self._request.stop_ids

    @property
    def settled_text(self) -> str:
        """The text that no later token can take back."""
        text, stops = self._stream.text, self._request.stops
        if not stops or self.finish_reason:
            return text
        self._settled = stops.settled_length(text, self._settled)
        return text[: self._settled]

    def output(self, index: int) -> CompletionOutput:
        request = self._request
        return CompletionOutput(
            index=index,
            text=self.settled_text,
            token_ids=self.token_ids.copy(),
            logprobs=None if request.params.logprobs is None else self.logprobs.copy(),
            cumulative_logprob=None if request.draw_settings.num_logprobs is None else self.cumulative_logprob,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            notes=ReplyNotes(self.markers, self.reply.reasoning_tokens, self._is_cut_short) if self.reply else None,
        )
