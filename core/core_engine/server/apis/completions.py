"""/v1/completions"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from core_engine.config.sampling import SamplingParams
from core_engine.server.answer import Json
from core_engine.server.apis.choices import ChoicesAnswer, Piece
from core_engine.server.apis.protocol import CompletionRequest, requested_structure
from core_engine.server.offsets import Offsets, offsets_in_decoded, offsets_in_source
from core_engine.server.service import Service
from core_engine.server.vocabulary import Position

USUAL_MAX_TOKENS = 16
"""OpenAI's, for when neither the request nor the checkpoint sets a limit."""


@dataclass
class _Progress:
    """One choice's logprobs. A token past the text sent so far waits, because a stop may yet cut its place away."""

    offsets: Offsets
    text_length: int
    waiting: list[tuple[int, Position, int]] = field(default_factory=list)

    def settled_by(self, piece: Piece) -> tuple[list[int], list[Position | None], list[int]]:
        """Their ids, logprobs and offsets."""
        self.text_length += len(piece.text)
        self.waiting += zip(piece.token_ids, piece.logprobs, self.offsets.of(piece.token_ids), strict=True)
        starts = [start for _, _, start in self.waiting]
        count = len(starts) if piece.finish_reason else bisect_right(starts, self.text_length)
        settled, self.waiting = self.waiting[:count], self.waiting[count:]
        return (
            [token_id for token_id, _, _ in settled],
            [position for _, position, _ in settled],
            [min(start, self.text_length) for start in starts[:count]],
        )


class CompletionAnswer(ChoicesAnswer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    prompt_in_choices = True

    def __init__(self, service: Service, body: CompletionRequest) -> None:
        is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        self._prompts = cast(list[str | list[int]], body.prompt if is_batch else [body.prompt])
        self._skips_special = True
        self._progress: dict[int, _Progress] = {}
        self.body = body
        super().__init__(service, body, len(self._prompts))

    def prepare(self) -> tuple[Iterable[list[int]], SamplingParams]:
        body = self.body
        prompt_logprobs, max_tokens = body.prompt_logprobs, body.token_limit
        is_unlimited = -1 in (body.n_predict, body.num_predict)
        if max_tokens is None and not is_unlimited and "max_tokens" not in self.service.defaults.values:
            max_tokens = USUAL_MAX_TOKENS
        if prompt_logprobs is None and body.echo:
            # The engine takes a request for no tokens only if it has the prompt to score.
            prompt_logprobs = 0 if body.logprobs is None and max_tokens == 0 else body.logprobs
        params = self.service.sampling_params(
            body,
            max_tokens=max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=requested_structure(body),
        )
        self._skips_special = params.skip_special_tokens
        tokens_of = partial(self.service.tokens_of, max_tokens=max_tokens, add_special_tokens=body.add_special_tokens)
        return (tokens_of(prompt, body, self.memory) for prompt in self._prompts), params

    def choice(self, piece: Piece) -> Json:
        echo = self._prompt_text(piece) if self.body.echo and piece.first else ""
        logprobs = None if self.body.logprobs is None else self._logprobs(piece, echo)
        return {"text": echo + piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _logprobs(self, piece: Piece, echo: str) -> Json:
        body, vocabulary, prompt_ids = self.body, self.service.vocabulary, piece.result.prompt_token_ids
        if piece.first:
            offsets = Offsets(vocabulary, skip_special=self._skips_special, after=prompt_ids, start=len(echo))
            self._progress[piece.index] = _Progress(offsets, len(echo))
        token_ids, positions, starts = self._progress[piece.index].settled_by(piece)
        if body.echo and piece.first:
            token_ids = [*prompt_ids, *token_ids]
            positions[:0] = piece.result.prompt_logprobs or ()
            starts[:0] = self._prompt_offsets(piece, echo)
        shown = vocabulary.completion_logprobs(token_ids, positions, as_ids=body.return_tokens_as_token_ids)
        return shown | {"text_offset": starts}

    def _as_written(self, piece: Piece) -> str | None:
        prompt = self._prompts[piece.prompt_number]
        return prompt if isinstance(prompt, str) and self.body.truncate_prompt_tokens is None else None

    def _prompt_text(self, piece: Piece) -> str:
        return self._as_written(piece) or self.service.vocabulary.detokenizer.decode(
            piece.result.prompt_token_ids, False
        )

    def _prompt_offsets(self, piece: Piece, text: str) -> list[int]:
        tokenizer = self.service.engine.tokenizer
        if self._as_written(piece) and tokenizer.is_fast:
            return offsets_in_source(tokenizer, text, add_special_tokens=self.body.add_special_tokens)
        return offsets_in_decoded(self.service.vocabulary, piece.result.prompt_token_ids, text)
