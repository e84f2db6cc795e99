"""The blocking interface."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from core_engine.chat.messages import Messages
from core_engine.chat.parser import message_of
from core_engine.chat.request import ChatRequest, ChatSettings, tool_choice_of
from core_engine.chat.turn import Chat
from core_engine.config.aliases import current_names
from core_engine.config.beam_search import BeamSearchParams, as_sampling_params
from core_engine.config.pooling import PoolingParams, truncating
from core_engine.contracts.errors import EngineError, RequestError
from core_engine.engine.blocking import outcomes
from core_engine.engine.frontend import AdapterChoice, Frontend, Params
from core_engine.engine.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from core_engine.engine.progress import Progress
from core_engine.engine.prompts import PromptInput

if TYPE_CHECKING:
    from core_engine.engine.pooling.calls import Inputs
    from core_engine.engine.request import Request

_ARGUMENTS = ("prompts", "sampling_params", "use_tqdm", "lora_request", "priority", "owner")


class LLM(Frontend):
    """Loads a model and runs batches of prompts through it. Several threads may call it at once."""

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput] | None = None,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: AdapterChoice = None,
        priority: int | Sequence[int] | None = None,
        owner: str = "",
        **vllm_names: Any,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is refused, none is run.

        If one fails later the others finish, and the error has their `results`. So has a KeyboardInterrupt.
        """
        prompts = current_names("generate", {"prompts": prompts, **vllm_names}, _ARGUMENTS, RequestError)["prompts"]
        if prompts is None:
            raise RequestError("no prompts were given")
        batch = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        requests = self._prepare(batch, sampling_params, adapters=lora_request, owner=owner, priority=priority)
        return self._run(requests, use_tqdm)

    def beam_search(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        params: BeamSearchParams,
        use_tqdm: bool = False,
        *,
        lora_request: AdapterChoice = None,
        **vllm_names: Any,
    ) -> list[BeamSearchOutput]:
        """The best continuations of each prompt, in the form that vLLM gives them."""
        current_names("beam_search", vllm_names, ("prompts", "params", "use_tqdm", "lora_request"), RequestError)

        def sequence(prompt: list[int], beam: CompletionOutput) -> BeamSearchSequence:
            tokens = prompt + beam.token_ids
            return BeamSearchSequence(
                tokens=tokens,
                text=self.get_tokenizer().decode(tokens, skip_special_tokens=params.skip_special_tokens),
                logprobs=beam.logprobs or [],
                cum_logprob=beam.cumulative_logprob or 0.0,
                finish_reason=beam.finish_reason,
                stop_reason=beam.stop_reason,
            )

        return [
            BeamSearchOutput(sequences=[sequence(result.prompt_token_ids, beam) for beam in result.outputs])
            for result in self.generate(prompts, as_sampling_params(params), use_tqdm, lora_request=lora_request)
        ]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: AdapterChoice = None,
        **vllm_names: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them, through the model's chat template.

        Each output's `message` has the reply's reasoning, text and calls apart.
        """
        chat = self.engine.chat
        if tool_call_parser or reasoning_parser:
            settings = ChatSettings(tool_call_parser=tool_call_parser, reasoning_parser=reasoning_parser)
            chat = Chat(self.engine.tokenizer, settings, why_no_images=self.engine.model.why_no_images)
        request = ChatRequest(
            messages=(),
            tools=() if tools is None else tools,
            tool_choice=tool_choice_of(tool_choice),
            parallel_tool_calls=parallel_tool_calls,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs or {},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        self.engine.require_generator()
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations: Sequence[Any] = messages if is_batch else [messages]
        each = zip(conversations, self._one_each(sampling_params, len(conversations)), strict=True)
        turns = [chat.prepare(replace(request, messages=one), params, or_unread=True) for one, params in each]
        prompts = [
            self.engine.prompts.from_chat(turn.prompt, truncating=turn.params.truncate_prompt_tokens is not None)
            for turn in turns
        ]
        results: list[RequestOutput | None]
        errors: dict[int, EngineError] = {}
        try:
            params = [turn.params for turn in turns]
            results = [*self.generate(prompts, params, use_tqdm, lora_request=lora_request, **vllm_names)]
        except EngineError as error:
            if not getattr(error, "results", None):
                raise
            results, errors = list(error.results), dict(error.errors)
        for index, turn in enumerate(turns):
            try:
                for output in result.outputs if (result := results[index]) else ():
                    output.message = message_of(turn.parser().feed(output))
            except RequestError as error:
                results[index], errors[index] = None, error
        if errors:
            raise _batch_error(results, errors)
        return [result for result in results if result]

    def load_weights(self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replace some or all tensors, named as in the checkpoint. Each call packs the whole model again."""
        with self.engine.paused() as weights:
            weights.replace(named_tensors)

    def sleep(self, level: int = 1) -> None:
        """Free the memory of the weights and the cache. At both of vLLM's levels the weights come back on waking."""
        if level not in (1, 2):
            raise RequestError(f"level must be 1 or 2, not {level!r}")
        with self.engine.paused() as weights:
            weights.sleep()

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """With `tags`, the engine wakes once both "weights" and "kv_cache" have been named."""
        with self.engine.paused() as weights:
            weights.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.engine.is_sleeping

    def reset_prefix_cache(self) -> bool:
        """No later request uses what is cached now. It always succeeds, and says so as vLLM's does."""
        self.engine.reset_prefix_cache()
        return True

    def embed(
        self,
        prompts: Inputs,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **vllm_names: Any,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text, in order. Refusals and failures are as in `generate`."""
        calls = self._pooling_calls("embed", vllm_names)
        call = calls.embed(prompts, truncating(pooling_params, truncate_prompt_tokens))
        return self._run(call.requests, use_tqdm, call.results)

    def classify(
        self,
        prompts: Inputs,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        **vllm_names: Any,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """For each text, the probability of each label."""
        calls = self._pooling_calls("classify", vllm_names)
        call = calls.classify(prompts, truncating(pooling_params, truncate_prompt_tokens))
        return self._run(call.requests, use_tqdm, call.results)

    def score(
        self,
        queries: Inputs,
        documents: Inputs,
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        chat_template: str | None = None,
        use_tqdm: bool = True,
        **vllm_names: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document fits the one query, or its own: a cross-encoder's score, or else the cosine."""
        calls = self._pooling_calls("score", vllm_names)
        call = calls.score(queries, documents, truncating(pooling_params, truncate_prompt_tokens), chat_template)
        return self._run(call.requests, use_tqdm, call.results)

    def _run(self, requests: list[Request], use_tqdm: bool, read: Callable[[list[Any]], list[Any]] = list) -> list[Any]:
        results: list[Any] = [None] * len(requests)
        errors: dict[int, EngineError] = {}
        try:
            with (
                closing(
                    Progress(len(requests), show=bool(use_tqdm), pooling=bool(self.engine.model.pooler))
                ) as progress,
                closing(outcomes(self.engine, requests)) as arrivals,
            ):
                for index, outcome in arrivals:
                    if isinstance(outcome, EngineError):
                        errors[index] = outcome
                    else:
                        results[index] = outcome
                    progress.add(outcome)
        except KeyboardInterrupt as interrupt:
            vars(interrupt).update(results=read(results))
            raise
        if errors:
            raise _batch_error(read(results), errors)
        return read(results)


def _batch_error(results: list[Any], errors: dict[int, EngineError]) -> EngineError:
    """A new one, because requests of several callers may have ended with the same error."""
    index = min(errors)
    message = str(errors[index])
    if len(results) > 1:
        finished = sum(result is not None for result in results)
        message = (
            f"prompts[{index}]: {message}\n{finished} of {len(results)} finished, and are in this error's `results`"
        )
    error = type(errors[index])(message)
    error.results, error.errors = results, dict(sorted(errors.items()))
    return error
