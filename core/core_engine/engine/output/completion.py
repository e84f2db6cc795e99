"""One continuation of a prompt: its tokens, text and logprobs, and whether it has ended."""

from __future__ import annotations

from copy import copy

from core_engine.contracts.step import Scores
from core_engine.engine.output.text import Detokenizer, TextStream, before_possible_stop, find_stop
from core_engine.engine.outputs import CompletionOutput, Logprob
from core_engine.engine.request import Request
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
        self.masks = masks
        self._request = request
        self._detokenizer = detokenizer if request.params.detokenize else None
        self._stream = TextStream(detokenizer, request.params.skip_special_tokens)
        # Where nobody reads the text before the end, it is decoded then, at once.
        self._text_as_it_goes = request.params.detokenize and (request.stream or bool(request.params.stop))
        if self._detokenizer:
            self._stream.follow(request.prompt_token_ids)

    def fork(self) -> Completion:
        other = copy(self)
        other.token_ids, other.logprobs, other._stream = self.token_ids.copy(), self.logprobs.copy(), copy(self._stream)
        other.masks = self.masks and self.masks.fork()
        return other

    def append(self, token_id: int, scores: Scores | None) -> None:
        request, params = self._request, self._request.params
        self.token_ids.append(token_id)
        if scores is not None:
            self.cumulative_logprob += scores.token.logprob
            if params.logprobs is not None:
                self.logprobs.append(logprob_table(scores, self._detokenizer))

        checked = len(self._stream.text)
        if self._text_as_it_goes and self._has_text(token_id):
            self._stream.add(token_id)
        may_stop = params.stop and len(self.token_ids) > params.min_tokens
        if may_stop and (match := find_stop(self._stream.text, checked, params.stop or ())):
            start, stop = match
            self._stream.text = self._stream.text[: start + len(stop) * params.include_stop_str_in_output]
            self.finish_reason, self.stop_reason = "stop", stop
        elif token_id in request.stop_ids:
            self.finish("stop")
            self.stop_reason = None if token_id in request.eos_token_ids else token_id
        elif len(self.token_ids) >= request.max_tokens:
            self.finish("length")
        elif self.masks:
            self.masks.accept(token_id)

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        if self._detokenizer and not self._text_as_it_goes:
            self._stream.add_all([token_id for token_id in self.token_ids if self._has_text(token_id)])
        if self._stream.pending:
            self._stream.flush()

    def _has_text(self, token_id: int) -> bool:
        return self._request.params.include_stop_str_in_output or token_id not in self._request.stop_ids

    @property
    def settled_text(self) -> str:
        """The text that no later token can take back."""
        text, stops = self._stream.text, self._request.params.stop
        return before_possible_stop(text, stops) if stops and not self.finish_reason else text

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
        )
