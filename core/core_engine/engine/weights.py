"""Changes a running engine's weights, and takes them out of memory and back. Call it while no request runs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import ConfigError, RequestError
from core_engine.runner.host import SentTensor, WorkerHost

_TAGS = frozenset({"weights", "kv_cache"})


class Weights:
    def __init__(
        self,
        setup: ModelSetup,
        num_blocks: Sequence[tuple[int, ...]],
        on_workers: Callable[[Callable[[WorkerHost], Any]], None],
        on_unload: Callable[[], None],
    ) -> None:
        self._setup, self._num_blocks, self._on_workers, self._on_unload = setup, num_blocks, on_workers, on_unload
        self._asleep: frozenset[str] = frozenset()
        """What `wake_up` has yet to name. The model is built when nothing is left, so new weights are packed once."""
        self._are_replaced = False

    @property
    def are_asleep(self) -> bool:
        return bool(self._asleep)

    def why_not_as_loaded(self) -> str | None:
        """Why workers that read the checkpoint would not be the equals of these."""
        if self._are_replaced:
            return "the weights from load_weights went with its workers; start a new engine and load them again"
        return "the engine is asleep, and the memory may be in other use" if self.are_asleep else None

    def sleep(self) -> None:
        if not self._setup.can_sleep:
            raise ConfigError("sleep() needs an engine that was started with enable_sleep_mode=True")
        self._unload()

    def wake_up(self, tags: Iterable[str] | None) -> None:
        named = _TAGS if tags is None else frozenset(tags)
        if named - _TAGS:
            raise RequestError(f"tags is a list of 'weights' and 'kv_cache', not {tags!r:.100}")
        if self._asleep and not self._asleep - named:
            self._on_workers(partial(_rebuild, num_blocks=self._num_blocks))
        self._asleep -= named

    def replace(self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        model, was_asleep = self._setup.model, self.are_asleep
        if model.quantization and not model.quantize_on_load:
            raise ConfigError(
                f"'{model.source}' is stored in {model.quantization}, so its tensors cannot be replaced by dense ones; "
                "start from the dense checkpoint"
            )
        try:
            for name, tensor in _checked_pairs(named_tensors):
                self._on_workers(partial(WorkerHost.stage_weight, name=name, tensor=SentTensor.of(tensor)))
            self._on_workers(WorkerHost.check_staged_weights)
            if not was_asleep:
                self._unload()
        except BaseException:
            self._on_workers(partial(WorkerHost.settle_staged_weights, commit=False))
            raise
        self._are_replaced = True
        self._on_workers(partial(WorkerHost.settle_staged_weights, commit=True))
        if not was_asleep:
            self.wake_up(None)

    def _unload(self) -> None:
        self._asleep = _TAGS
        self._on_unload()
        self._on_workers(WorkerHost.unload)


def _checked_pairs(given: Any) -> Iterator[tuple[str, torch.Tensor]]:
    wanted = "load_weights takes (name, tensor) pairs, such as a model's named_parameters() or state_dict()"
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise RequestError(f"{wanted}, and got a {type(given).__name__}")
    is_empty = True
    for pair in given.items() if isinstance(given, Mapping) else given:
        match pair:
            case str(name), torch.Tensor(is_meta=True):
                raise RequestError(f"{name} is on the meta device, so it has no values; load or gather it first")
            case str(name), torch.Tensor() as tensor:
                is_empty = False
                yield name, tensor
            case str(name), other:
                raise RequestError(f"{wanted}, and got a {type(other).__name__} for {name!r}")
            case _:
                raise RequestError(f"{wanted}, and got a {type(pair).__name__} in place of a pair")
    if is_empty:  # or a trainer would go on with stale weights and never know
        raise RequestError("load_weights got no tensors; an iterator can be read only once, so make one for each call")


def _rebuild(host: WorkerHost, *, num_blocks: Sequence[tuple[int, ...]]) -> None:
    host.unload()  # whatever an attempt that failed has left
    host.load(show_progress=False)
    host.allocate(num_blocks=num_blocks)
