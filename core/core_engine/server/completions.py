"""/v1/completions"""

from typing import cast

from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import RequestError
from core_engine.server.answer import Answer, Json, Piece
from core_engine.server.protocol import CompletionRequest
from core_engine.server.service import Service, requested_structure, sampling_params
from core_engine.server.settings import MAX_REPEATED_LOGPROBS
from core_engine.server.vocabulary import Position


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_in_choices = True

    def __init__(self, service: Service, body: CompletionRequest) -> None:
        is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        self._prompts = cast(list[str | list[int]], body.prompt if is_batch else [body.prompt])
        self._offsets: dict[int, int] = {}
        self.body = body
        super().__init__(service, body, len(self._prompts))

    def prepare(self) -> tuple[list[list[int]], SamplingParams]:
        body = self.body
        prompt_logprobs = body.prompt_logprobs
        if prompt_logprobs is None and body.echo:
            # The engine takes a request for no tokens only if it has the prompt to score.
            prompt_logprobs = 0 if body.logprobs is None and body.max_tokens == 0 else body.logprobs
        params = sampling_params(
            body,
            max_tokens=body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=requested_structure(body),
        )
        prompts = [
            self.service.tokens_of(prompt, body, max_tokens=body.max_tokens, add_special_tokens=body.add_special_tokens)
            for prompt in self._prompts
        ]
        if prompt_logprobs is not None:
            # They are computed once but written for every sample, so a small request could fill the memory.
            repeated = (body.n - 1) * sum(map(len, prompts)) * (prompt_logprobs + 1)
            if repeated > MAX_REPEATED_LOGPROBS:
                raise RequestError(
                    f"the samples would repeat {repeated} prompt logprobs, and the limit is {MAX_REPEATED_LOGPROBS}; "
                    "score the prompt in a request with n=1"
                )
        return prompts, params

    def choice(self, piece: Piece) -> Json:
        text, token_ids = piece.text, piece.token_ids
        positions: list[Position | None] = list(piece.logprobs)
        if self.body.echo and piece.first:
            text = self._prompt_text(piece) + text
            token_ids = [*piece.result.prompt_token_ids, *token_ids]
            positions[:0] = piece.result.prompt_logprobs or ()
        logprobs = None
        if self.body.logprobs is not None:
            offset = self._offsets.get(piece.index, 0)
            logprobs = self.service.vocabulary.completion_logprobs(
                token_ids, positions, offset=offset, as_ids=self.body.return_tokens_as_token_ids
            )
            self._offsets[piece.index] = offset + sum(map(len, logprobs["tokens"]))
        return {"text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _prompt_text(self, piece: Piece) -> str:
        prompt = self._prompts[piece.prompt_number]
        if isinstance(prompt, str) and self.body.truncate_prompt_tokens is None:
            return prompt
        return str(self.service.engine.tokenizer.decode(piece.result.prompt_token_ids))
