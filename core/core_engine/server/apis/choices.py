"""What the two completion routes share: cumulative results become choices, whole or in chunks."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pydantic_core import to_json

from core_engine.engine.outputs import CompletionOutput, RequestOutput
from core_engine.server.answer import MAX_TOKENS_ON_LOOP, Answer, Json
from core_engine.server.apis.protocol import ChoicesRequest
from core_engine.server.bodies import long_json
from core_engine.server.errors import ApiError
from core_engine.server.service import Service
from core_engine.server.vocabulary import Position, prompt_logprobs


@dataclass(frozen=True, slots=True)
class Piece:
    """What one choice has gained since it was last sent. Unstreamed, that is all of it."""

    index: int
    prompt_number: int
    result: RequestOutput
    output: CompletionOutput
    first: bool
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Position]
    finish_reason: str | None
    stop_reason: int | str | None


class ChoicesAnswer(Answer):
    """A subclass says how a piece is written as a choice."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_in_choices: ClassVar[bool]
    """Where vLLM's clients look for the prompt's ids and logprobs: in each choice, or else beside the choices."""

    def __init__(self, service: Service, body: ChoicesRequest, num_prompts: int) -> None:
        super().__init__(service, body, num_prompts)
        self.is_slow_to_finish = False
        self._body = body
        self._sent: dict[int, tuple[int, int] | None] = {}
        """By choice: the characters and tokens sent so far, or None once it is finished."""

    @abstractmethod
    def choice(self, piece: Piece) -> Json: ...

    def whole(self) -> Json:
        choices = [choice for number in sorted(self.latest) for choice in self._new_choices(number)]
        return {**self._head(), "choices": choices, "usage": self._usage(), **self._beside_choices()}

    def events(self, number: int) -> Iterator[bytes]:
        common, options, is_first = self._head(), self._body.stream_options, not self._sent
        if options.include_usage:
            common["usage"] = self._usage() if options.continuous_usage_stats else None
        write = long_json if self.is_slow(number) else to_json
        for choice in self._new_choices(number):
            yield _event(write({**common, "choices": [choice], **(self._beside_choices() if is_first else {})}))
            is_first = False

    def last_events(self, error: ApiError | None) -> Iterator[bytes]:
        if error:
            yield _event(to_json(error.body()))
        elif self._body.stream_options.include_usage:
            yield _event(to_json({**self._head(), "choices": [], "usage": self._usage()}))
        yield b"data: [DONE]\n\n"

    def is_slow(self, number: int) -> bool:
        if self.is_slow_to_finish and any(output.finish_reason for output in self.latest[number].outputs):
            return True
        return self._unsent_tokens(number) > MAX_TOKENS_ON_LOOP

    def _unsent_tokens(self, number: int) -> int:
        """With their logprobs, and with whatever else each choice's event goes through."""
        body, result, count = self._body, self.latest[number], 0
        for output in result.outputs:
            index = number * body.n + output.index
            if index not in self._sent and (body.echo or body.return_token_ids or result.prompt_logprobs):
                count += len(result.prompt_token_ids) * _entries(result.prompt_logprobs)
            if sent := self._sent.get(index, (0, 0)):
                count += (len(output.token_ids) - sent[1]) * _entries(output.logprobs)
        return count + len(self.latest) * body.stream_options.continuous_usage_stats

    def _head(self) -> Json:
        kind = self.chunk_object if self._body.stream else self.whole_object
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _new_choices(self, number: int) -> Iterator[Json]:
        result = self.latest[number]
        for output in result.outputs:
            if piece := self._next_piece(number, result, output):
                choice = {"index": piece.index, **self.choice(piece), "stop_reason": piece.stop_reason}
                if self._body.return_token_ids:
                    choice["token_ids"] = piece.token_ids
                if piece.first and self.prompt_in_choices:
                    choice |= self._about_prompt(result)
                yield choice

    def _beside_choices(self) -> Json:
        return {} if self.prompt_in_choices else self._about_prompt(self.latest[0])

    def _about_prompt(self, result: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": result.prompt_token_ids} if self._body.return_token_ids else {}
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(result.prompt_logprobs or ())
        return fields

    def _next_piece(self, number: int, result: RequestOutput, output: CompletionOutput) -> Piece | None:
        index = number * self._body.n + output.index
        first, sent = index not in self._sent, self._sent.get(index, (0, 0))
        now = None if output.finish_reason else (len(output.text), len(output.token_ids))
        if sent is None or sent == now:
            return None
        self._sent[index] = now
        text, token_ids, logprobs = (
            output.text[sent[0] :],
            output.token_ids[sent[1] :],
            (output.logprobs or [])[sent[1] :],
        )
        ending = output.finish_reason, output.stop_reason
        return Piece(index, number, result, output, first, text, token_ids, logprobs, *ending)

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }


def _entries(positions: Sequence[Position | None] | None) -> int:
    return 1 + len(positions[-1] or ()) if positions else 1


def _event(data: bytes) -> bytes:
    return b"data: %s\n\n" % data
