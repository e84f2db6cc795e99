"""This engine's two interfaces, with the attributes through which vLLM's callers look inside theirs."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Self

import core_engine
from core_engine import LoRARequest, RequestError, RequestOutput, SamplingParams

from core_engine_vllm.arguments import EngineArgs, ModelConfig
from core_engine_vllm.missing import SaysWhatItLacks, lacks
from core_engine_vllm.old_names import current_options


@dataclass(frozen=True)
class LLMEngine(SaysWhatItLacks):
    model_config: ModelConfig
    tokenizer: Any


class LLM(core_engine.LLM, SaysWhatItLacks):
    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **current_options(options))
        self.llm_engine = _inside(self, EngineArgs(model, **options))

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
        self.engine = _inside(self._llm, engine_args)
        self.model_config, self.tokenizer = self.engine.model_config, self.engine.tokenizer

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, lora_request: LoRARequest | None = None, **others: object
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


def _inside(llm: core_engine.LLM | core_engine.AsyncLLM, arguments: EngineArgs) -> LLMEngine:
    return LLMEngine(ModelConfig(arguments, llm.max_model_len), llm.get_tokenizer())
