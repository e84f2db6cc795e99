"""What `LLM` and `AsyncLLM` have in common: an engine that lives as long as they do."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from core_engine.collector import importing_libraries
from core_engine.config.aliases import current_names
from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import RequestError
from core_engine.logs import show_logs

if TYPE_CHECKING:
    from core_engine.config.lora import LoRARequest
    from core_engine.engine.adapters import Adapter
    from core_engine.engine.pooling.calls import PoolingCalls
    from core_engine.engine.prompts import PromptInput
    from core_engine.engine.request import Request

Params = SamplingParams | Sequence[SamplingParams] | None
AdapterChoice: TypeAlias = "LoRARequest | Adapter | list[LoRARequest | None] | tuple[LoRARequest | None, ...] | None"


class Frontend:
    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """`model` is a Hugging Face name or a folder. `options` are the fields of `EngineArgs`."""
        from core_engine.registry.arguments import engine_args

        args = engine_args(model=model, **options)
        show_logs()
        with importing_libraries():
            from core_engine.engine.engine import Engine  # heavy, and so not imported with the package

        self.engine = Engine(args)
        self._close = weakref.finalize(self, self.engine.close)

    @property
    def max_model_len(self) -> int:
        return self.engine.max_model_len

    def get_tokenizer(self) -> Any:
        return self.engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without parameters uses: the checkpoint's defaults."""
        return self.engine.sampling_defaults.params()

    def close(self) -> None:
        """Stop the workers and free the model. Requests that are still running get an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self,
        prompts: Sequence[PromptInput],
        params: Params,
        *,
        stream: bool = False,
        adapters: AdapterChoice = None,
        owner: str = "",
        group: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[Request]:
        requests, chosen = [], self._adapters(adapters, len(prompts))
        ranks = priority if isinstance(priority, Sequence) else [0 if priority is None else priority] * len(prompts)
        if len(ranks) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(ranks)} priorities; give one for each")
        group = self.engine.new_group() if group is None else group
        prepare = partial(self.engine.prepare, stream=stream, owner=owner, group=group)
        each, checked = list(self._one_each(params, len(prompts))), {}
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                if id(own) not in checked:
                    checked[id(own)] = self.engine.preparer.check(own)
                requests.append(prepare(prompt, checked[id(own)], adapter=chosen[index], priority=ranks[index]))
            except RequestError as error:
                raise RequestError(f"prompts[{index}]: {error}" if len(prompts) > 1 else str(error)) from None
        return requests

    def _adapters(self, asked: AdapterChoice, count: int) -> list[Adapter | None]:
        if not isinstance(asked, list | tuple):
            return [self.engine.adapters.find(asked)] * count
        if len(asked) != count:
            raise RequestError(f"there are {count} prompts and {len(asked)} LoRARequests; give one, or one for each")
        distinct = {id(one): one for one in asked}  # each is read once, even if there are more than are kept
        found = {key: self.engine.adapters.find(one) for key, one in distinct.items()}
        return [found[id(one)] for one in asked]

    def _pooling_calls(
        self, method: str, vllm_names: dict[str, Any], owner: str = "", priority: int = 0
    ) -> PoolingCalls:
        from core_engine.engine.pooling.calls import PoolingCalls  # as heavy as the engine

        current_names("pooling", vllm_names, ("pooling_params", "truncate_prompt_tokens", "use_tqdm"), RequestError)
        return PoolingCalls(self.engine, method, owner=owner, priority=priority)

    def _one_each(self, params: Params, count: int) -> Sequence[SamplingParams]:
        each = params if isinstance(params, Sequence) else [params] * count
        if len(each) != count:
            raise RequestError(f"there are {count} prompts and {len(each)} SamplingParams; give one, or one for each")
        default = self.get_default_sampling_params()
        return [default if own is None else own for own in each]
