"""The core's object on a worker: it loads the model, owns the cache and runs steps."""

import gc
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import cache, cached_property, partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from core_engine.config.setup import ModelSetup
from core_engine.contracts.attention import AttentionBackend
from core_engine.contracts.features import HOST_SAMPLING
from core_engine.contracts.hooks import Kind
from core_engine.contracts.kernels import Kernels
from core_engine.contracts.loader import Loader
from core_engine.contracts.model.spec import ModelSpec
from core_engine.contracts.quantization import QuantizationMethod
from core_engine.contracts.step import IntArray, Scores, Scoring, Step, StepResult
from core_engine.contracts.worker import Worker
from core_engine.loaders.folder import FolderLoader
from core_engine.loaders.weight_files import read_module
from core_engine.model.caches import Caches
from core_engine.model.checkpoint import Checkpoint
from core_engine.model.decoder import Decoder
from core_engine.model.inputs import Inputs, adapter_slots
from core_engine.model.lowering import Lowering
from core_engine.model.memory import refusing_what_does_not_fit
from core_engine.model.operations import Operations
from core_engine.model.ranks import Ranks
from core_engine.model.weights import Weights
from core_engine.runner.dummy_steps import largest_steps, warm_up_steps
from core_engine.runner.finite import FiniteCheck
from core_engine.runner.forward import Forward, Model
from core_engine.runner.pooling import Pooling
from core_engine.runner.sampling import Drawn, Sampler, result_of
from core_engine.runner.sampling.device import DeviceSampler
from core_engine.runner.sampling.host import HostSampler
from core_engine.runner.transfers import Transfers
from core_engine.runner.weight_store import WeightStore

if TYPE_CHECKING:
    from core_engine.runner.images import ImageEmbeddings

LOGIT_ROWS = 256
"""Logits exist for this many rows at a time, however long the prompt or large the batch."""

P = ParamSpec("P")
T = TypeVar("T")


def _on_device(method: Callable[Concatenate["ModelRunner", P], T]) -> Callable[Concatenate["ModelRunner", P], T]:
    """Calls come from any thread, and each thread has a current device and an autograd mode of its own."""

    @wraps(method)
    def call(runner: "ModelRunner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        index = runner._transfers.accelerator_index
        with torch.inference_mode(), nullcontext() if index is None else torch.accelerator.device_index(index):
            return method(runner, *args, **kwargs)

    return call


def _first_rows(hidden: Tensor, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return hidden[:count], logits[:count]


class _InFlight(NamedTuple):
    wait: Callable[[], None]
    drawn: Sequence[Drawn]
    scored: Sequence[Sequence[Callable[[], list[Scores]]]]
    pooled: Tensor | None
    not_finite: Callable[[], list[int]]
    logits: dict[int, Tensor]
    image_errors: dict[bytes, str]


class ModelRunner:
    """Call `load`, `cache_budget` and `allocate` in that order; then `launch` and `finish` steps."""

    def __init__(
        self,
        *,
        setup: ModelSetup,
        loader: type[Loader] = FolderLoader,
        worker: Worker,
        attention: type[AttentionBackend],
        kernels: type[Kernels],
        quantization: type[QuantizationMethod] | None,
        kernel_features: frozenset[str] = frozenset(),
        main: "ModelRunner | None" = None,
    ) -> None:
        """For a layer for multi-token prediction, `main` runs the model that it is part of, and is loaded first."""
        self._main = main
        self._setup, self._worker, self._device = setup, worker, worker.device()
        self._loader = loader(spec=setup.model.loader_spec)
        self._backend, self._kernels, self._quantization = attention, kernels, quantization
        self._kernel_features = kernel_features
        self._transfers = Transfers(self._device)
        self._finite = FiniteCheck(self._transfers)
        self._is_warm = self._transfers.on_host
        self._in_flight: deque[_InFlight] = deque()
        self._latest_tokens: Sequence[Sequence[int] | Tensor] = ()
        self._images: ImageEmbeddings | None = None

    @cached_property
    def _caches(self) -> Caches:
        return Caches(self._setup, self._backend, self._device)

    @cached_property
    def _config(self) -> Any:
        """Read once, since the checkpoint may be gone when the model is built again."""
        return self._loader.config()

    @cached_property
    def _modules(self) -> dict[str, dict[str, Tensor]]:
        """Read once too."""
        model = self._setup.model
        return {one.folder: read_module(model.files, one.folder) for one in model.pooler.dense} if model.pooler else {}

    @cached_property
    def weight_store(self) -> WeightStore:
        if self._main:
            return self._main.weight_store
        spec = self._setup.model.spec
        is_tied = spec.tied if isinstance(spec, ModelSpec) else getattr(self._config, "tie_word_embeddings", False)
        return WeightStore(self._loader, keeps_all=self._setup.can_sleep, is_tied=is_tied)

    @_on_device
    def load(self, *, show_progress: bool) -> dict[Kind, str]:
        """What it costs that the loader or the kernels hold weights in a larger form, if they do."""
        setup, model = self._setup, self._setup.model
        with Checkpoint(self.weight_store.tensors(), model.source, show_progress=show_progress) as checkpoint:
            weights = Weights(
                checkpoint=checkpoint,
                method=self._quantization(spec=setup.quantization_spec()) if self._quantization else None,
                method_name=model.quantization,
                dtype=getattr(torch, model.dtype),
                activation_dtype=getattr(torch, setup.activation_dtype),
                lowering=Lowering(self._kernel_features),
                modules=self._modules,
            )
            kernels = self._kernels(spec=setup.kernel_spec(self._device))
            transfers = self._transfers
            on_host = HostSampler(kernels if HOST_SAMPLING in self._kernel_features else None)
            self._sampler: Sampler = on_host if transfers.on_host else DeviceSampler(kernels, transfers, self._finite)
            operations = Operations(
                weights=weights, kernels=kernels, ranks=Ranks(self._worker), head_bits=setup.quantize_head
            )
            with refusing_what_does_not_fit(
                f"the weights of '{model.source}' and a step's buffers",
                self._device,
                "use a quantized checkpoint, a 16-bit dtype, a lower max_num_batched_tokens or more devices "
                "(tensor_parallel_size)",
            ):
                inputs, spec = Inputs(setup, self._device), model.spec
                if isinstance(spec, ModelSpec):
                    main = cast(Decoder, self._main._model) if self._main else None
                    decoder = Decoder(spec, setup, operations, self._caches, inputs, main)
                    self._model: Model = decoder
                    if model.pooler:
                        self._pooling = Pooling(model.pooler.modes, decoder.pooling_head, transfers, self._finite)
                else:
                    from core_engine.model.fallback.model import (
                        FallbackModel,  # transformers' modules are slow to import
                    )

                    self._model = FallbackModel(spec, deepcopy(self._config), setup, operations, self._caches, inputs)
                if isinstance(spec, ModelSpec) and spec.vision:
                    from core_engine.runner.images import ImageEmbeddings  # and so are a tower's

                    self._images = ImageEmbeddings(
                        spec.vision, spec.width, deepcopy(self._config), operations, transfers
                    )
                weights.forget()
                self.only_kernels = isinstance(spec, ModelSpec) and operations.only_kernels
                self._forward = Forward(self._model, self._caches, inputs, self._worker, setup)
                logits = 0 if model.pooler else model.vocab_size
                self._logits = self._model.hidden.new_empty(min(LOGIT_ROWS, setup.max_tokens), logits)
                # After a step the processor's caches are cold, and torch then takes 50 microseconds over a slice.
                self._first_rows = cache(partial(_first_rows, self._model.hidden, self._logits))
        costs: dict[Kind, str | None] = {"loader": checkpoint.cost, "kernels": weights.lowering.cost()}
        return {kind: cost for kind, cost in costs.items() if cost}

    def adapter_targets(self) -> dict[str, tuple[int, int]]:
        return self._model.adapters.targets() if self._model.adapters else {}

    @_on_device
    def bytes_per_block(self) -> tuple[int, ...]:
        """What one block of each pool takes, over all its caches."""
        return self._caches.bytes_per_block()

    @_on_device
    def cache_budget(self, *others: "ModelRunner") -> int:
        """For its caches and those of the `others` on its device together."""

        def worst_case() -> None:
            for runner in (self, *others):
                runner.allocate(num_blocks=[1] * len(runner.bytes_per_block()))
                runner._run(largest_steps(runner._setup))
            if self._images:
                self._images.encode_the_largest()

        budget = self._worker.cache_budget(worst_case=worst_case)
        for runner in (self, *others):
            runner._forward.forget_recordings()
            runner._caches.release()
        return budget

    @_on_device
    def allocate(self, *, num_blocks: Sequence[int]) -> None:
        """Make the caches. A pool's usable blocks are 1 to its number."""
        self._forward.forget_recordings()
        remedy = "lower kv_cache_memory_bytes, num_gpu_blocks_override or gpu_memory_utilization"
        with refusing_what_does_not_fit(f"{sum(num_blocks)} cache blocks", self._device, remedy):
            self._caches.allocate(num_blocks)
        self._forward.record_start_up_sizes()
        if not self._is_warm:
            self._is_warm = True
            self._run(warm_up_steps(self._setup, most_scored=LOGIT_ROWS))

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.launch(step=step)
            self.finish()

    @_on_device
    def launch(self, *, step: Step) -> None:
        if self._model.adapters:
            for slot, adapter in step.adapter_loads:
                self._model.adapters.load(slot, adapter)
        if step.block_copies:
            self._caches.copy_blocks(step.block_copies)
        if step.hidden_slots is not None:
            self._take_in_hidden_states(step.hidden_slots)
        image_errors = self._images.update(step) if self._images else {}
        if self._images and step.images:
            self._forward.run_with_images(step, self._latest_tokens, self._finite, self._images.of(step))
        elif len(step.token_ids):
            self._forward.run(step, self._latest_tokens, self._finite)
        if self._setup.model.keeps_hidden_states and (count := len(step.token_ids)):
            kept, slots = self._caches.hidden_states, self._transfers.upload(self._caches.slots[0][:count])
            kept[slots] = self._model.hidden[:count].to(kept.dtype)
        drawn, returned, size = [], {}, self._logits.shape[0]
        for start in range(0, len(step.draws), size):
            draws = step.draws[start : start + size]
            logits = self._logits_of(step, rows := [draw.row for draw in draws])
            for row in set(step.returned_rows).intersection(rows):
                returned[row] = logits[rows.index(row)].to(torch.float32, copy=True)
            drawn.append(self._sampler.draw(logits, draws))
        scored = [self._score(step, scoring) for scoring in step.scorings]
        pooled = self._pooling.run(step, self._model.hidden) if step.poolings else None
        self._latest_tokens = [piece.token_ids for piece in drawn]
        self._in_flight.append(
            _InFlight(self._transfers.fence(), drawn, scored, pooled, self._finite.end_step(), returned, image_errors)
        )

    def finish(self) -> StepResult:
        wait, drawn, scored, pooled, not_finite, logits, image_errors = self._in_flight.popleft()
        wait()
        return result_of(
            [outcome for piece in drawn for outcome in piece.read()],
            scored=[[scores for read in pieces for scores in read()] for pieces in scored],
            pooled=() if pooled is None else list(pooled.numpy()),
            not_finite=not_finite() + [row for piece in drawn for row in piece.not_finite],
            logits={row: values.cpu().numpy() for row, values in logits.items()},
            image_errors=image_errors,
        )

    @_on_device
    def unload(self) -> None:
        """Give back the memory of the weights and the cache. `load` and `allocate` may follow."""
        self._drop_the_model()
        gc.collect()  # transformers' modules refer to one another
        self._worker.release_memory()

    def close(self) -> None:
        self._drop_the_model()
        vars(self).pop("weight_store", None)

    def _drop_the_model(self) -> None:
        for name in ("_forward", "_model", "_logits", "_first_rows", "_sampler", "_pooling", "_caches"):
            vars(self).pop(name, None)
        self._images = None

    def _take_in_hidden_states(self, slots: IntArray) -> None:
        assert self._main and isinstance(self._model, Decoder)
        source, rows = (self._model.hidden, -1 - slots) if slots[0] < 0 else (self._main._caches.hidden_states, slots)
        self._model.hidden_taken_in[: len(rows)] = source[self._transfers.upload(rows)]

    def _score(self, step: Step, scoring: Scoring) -> list[Callable[[], list[Scores]]]:
        pieces, size = [], self._logits.shape[0]
        for start in range(0, len(scoring.targets), size):
            targets, first = scoring.targets[start : start + size], scoring.first_row + start
            logits = self._logits_of(step, rows := list(range(first, first + len(targets))))
            self._finite.logits(logits, rows)
            pieces.append(self._sampler.score(logits, targets, scoring.num_logprobs))
        return pieces

    def _logits_of(self, step: Step, rows: list[int]) -> Tensor:
        first, count = rows[0], len(rows)
        hidden, logits = self._first_rows(count)
        if rows != list(range(first, first + count)):
            hidden = self._model.hidden.index_select(0, self._transfers.upload(np.array(rows)))
        elif first:
            hidden = self._model.hidden[first : first + count]
        slots = self._transfers.upload(adapter_slots(step)[rows]) if self._model.adapters else None
        self._model.logits(hidden, logits, slots)
        return logits
