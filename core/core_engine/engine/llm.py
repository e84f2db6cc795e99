"""The blocking interface."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from core_engine.chat.messages import Messages
from core_engine.chat.parser import message_of
from core_engine.chat.request import ChatRequest, ChatSettings, tool_choice_of
from core_engine.chat.turn import Chat
from core_engine.config.aliases import current_names
from core_engine.config.beam_search import BeamSearchParams, as_sampling_params
from core_engine.contracts.errors import EngineError, RequestError
from core_engine.engine.blocking import outcomes
from core_engine.engine.frontend import Frontend, Params
from core_engine.engine.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, RequestOutput
from core_engine.engine.progress import Progress
from core_engine.engine.prompts import PromptInput

_ARGUMENTS = ("prompts", "sampling_params", "use_tqdm")


class LLM(Frontend):
    """Loads a model and runs batches of prompts through it. Several threads may call it at once."""

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput] | None = None,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **vllm_names: Any,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any prompt is refused, none is run.

        If one fails later the others finish, and the error has their `results`. So has a KeyboardInterrupt.
        """
        prompts = current_names("generate", {"prompts": prompts, **vllm_names}, _ARGUMENTS, RequestError)["prompts"]
        if prompts is None:
            raise RequestError("no prompts were given")
        batch = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        requests = self._prepare(batch, sampling_params)
        results: list[Any] = [None] * len(requests)
        errors: dict[int, EngineError] = {}
        try:
            with (
                closing(Progress(len(requests), show=bool(use_tqdm))) as progress,
                closing(outcomes(self.engine, requests)) as arrivals,
            ):
                for index, outcome in arrivals:
                    if isinstance(outcome, EngineError):
                        errors[index] = outcome
                    else:
                        results[index] = outcome
                    progress.add(outcome)
        except KeyboardInterrupt as interrupt:
            vars(interrupt).update(results=results)
            raise
        if errors:
            raise _batch_error(results, errors)
        return results

    def beam_search(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        params: BeamSearchParams,
        use_tqdm: bool = False,
        **vllm_names: Any,
    ) -> list[BeamSearchOutput]:
        """The best continuations of each prompt, in the form that vLLM gives them."""
        current_names("beam_search", vllm_names, ("prompts", "params", "use_tqdm"), RequestError)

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
            for result in self.generate(prompts, as_sampling_params(params), use_tqdm)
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
            results = [*self.generate(prompts, [turn.params for turn in turns], use_tqdm, **vllm_names)]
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


def _batch_error(results: list[RequestOutput | None], errors: dict[int, EngineError]) -> EngineError:
    """A new one, because requests of several callers may have ended with the same error."""
    index = min(errors)
    message = str(errors[index])
    if len(results) > 1:
        finished = len(results) - len(errors)
        message = (
            f"prompts[{index}]: {message}\n{finished} of {len(results)} finished, and are in this error's `results`"
        )
    error = type(errors[index])(message)
    error.results, error.errors = results, dict(sorted(errors.items()))
    return error
