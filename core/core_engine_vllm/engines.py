"""This engine's two interfaces, with the attributes through which vLLM's callers look inside theirs."""

import weakref
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Self

import core_engine
from core_engine import LoRARequest, RequestError, RequestOutput, SamplingParams

from core_engine_vllm.arguments import EngineArgs, ModelConfig
from core_engine_vllm.missing import SaysWhatItLacks, lacks
from core_engine_vllm.old_names import current_options


@dataclass(frozen=True)
class ModelRunner(SaysWhatItLacks):
    """Trainers reach it as `llm_engine.model_executor.driver_worker.model_runner`."""

    _llm: core_engine.LLM

    @property
    def driver_worker(self) -> Self:
        return self

    model_runner = driver_worker

    def reload_weights(self, weights_iterator: Any, is_checkpoint_format: bool = True) -> None:
        if not is_checkpoint_format:
            raise RequestError(lacks("reload_weights(is_checkpoint_format=False)"))
        self._llm.load_weights(weights_iterator)


@dataclass(frozen=True)
class LLMEngine(SaysWhatItLacks):
    model_config: ModelConfig
    tokenizer: Any


@dataclass(frozen=True)
class BlockingEngine(LLMEngine):
    model_executor: ModelRunner

    def reset_encoder_cache(self) -> None:
        """New weights drop it by themselves."""


class LLM(core_engine.LLM, SaysWhatItLacks):
    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **current_options(options))
        config = ModelConfig(EngineArgs(model, **options), self.max_model_len)
        # A cycle would keep the model in memory after `del llm`.
        self.llm_engine = BlockingEngine(config, self.get_tokenizer(), ModelRunner(weakref.proxy(self)))

    def generate(
        self, prompts: Any = None, *arguments: Any, prompt_token_ids: Any = None, **options: Any
    ) -> list[RequestOutput]:
        if (ids := prompt_token_ids) is not None:
            if prompts is not None:
                raise RequestError("prompt_token_ids contradicts prompts; give one of them")
            prompts = [{"prompt_token_ids": one} for one in (ids if len(ids) and hasattr(ids[0], "__len__") else [ids])]
        return super().generate(prompts, *arguments, **options)


class AsyncLLMEngine(SaysWhatItLacks):
    """Stands for vLLM's old `AsyncLLMEngine` and its newer `AsyncLLM`."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self._llm = core_engine.AsyncLLM(**current_options(vars(engine_args)))
        self.engine = LLMEngine(ModelConfig(engine_args, self._llm.max_model_len), self._llm.get_tokenizer())
        self.model_config, self.tokenizer = self.engine.model_config, self.engine.tokenizer

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        **others: object,
    ) -> AsyncGenerator[RequestOutput]:
        if given := [name for name, value in others.items() if value]:
            raise RequestError(lacks(f"generate({given[0]}=...)"))
        return self._llm.generate(prompt, sampling_params, request_id, lora_request)

    async def abort(self, request_id: str) -> None:
        await self._llm.abort(request_id)

    async def get_tokenizer(self) -> Any:
        return self.tokenizer

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    def shutdown(self) -> None:
        self._llm.close()
