"""Runs users' logits processors in the driver, a row at a time, so that one that fails takes only its request along."""

import inspect
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import ConfigError, RequestError
from core_engine.contracts.logits import LogitsContext, LogitsProcessor, LogitsProcRequestState
from core_engine.contracts.step import Draw, StepResult
from core_engine.runner.sampling import result_of
from core_engine.runner.sampling.edits import Row
from core_engine.runner.sampling.host import draw_processed

_SPARE_SLOT = 0
"""Where a new request is shown to the processors, to learn whether any wants it."""


def load_classes(given: Iterable[object]) -> list[type[LogitsProcessor]]:
    classes = []
    for entry in given:
        try:
            cls = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
        except Exception as error:
            message = f"the logits processor {entry!r} cannot be imported as module:Class: {error}"
            is_absent = isinstance(error, ModuleNotFoundError)
            raise ConfigError(message + "; install it, or add its folder to PYTHONPATH" * is_absent) from error
        if isinstance(cls, LogitsProcessor):
            raise ConfigError(f"give the logits processor {_name(cls)} as its class: the engine builds the instances")
        if not (isinstance(cls, type) and issubclass(cls, LogitsProcessor)) or inspect.isabstract(cls):
            raise ConfigError(
                f"the logits processor {entry!r} is no subclass of core_engine.LogitsProcessor that writes "
                "apply(logits, ctx); a function goes in SamplingParams(logits_processors=[...])"
            )
        classes.append(cls)
    return classes


def validate(classes: Iterable[type[LogitsProcessor]], params: SamplingParams) -> None:
    for cls in classes:
        _guarded(cls, cls.validate_params, params)


class _Slot(NamedTuple):
    number: int
    active: Sequence[LogitsProcessor]


class Processors:
    """One replica's. A sequence keeps its slot until the slots run out, and then the longest unused one goes."""

    def __init__(
        self, classes: Sequence[type[LogitsProcessor]], config: Any, *, sequences: int, length: int, vocab_size: int
    ) -> None:
        count = 1 + sequences if classes else 0
        prompt, prefill, total = (_buffer(count) for _ in range(3))
        self._state = LogitsProcRequestState(
            device=torch.device("cpu"),
            max_num_reqs=count,
            vocab_size=vocab_size,
            all_token_ids=_buffer(count, length),
            prompt_len=prompt,
            prompt_len_np=prompt.numpy(),
            prefill_len=prefill,
            prefill_len_np=prefill.numpy(),
            total_len=total,
        )
        self._slots: dict[Hashable, _Slot] = {}
        self._instances = [_guarded(cls, cls, config, self._state, error=ConfigError) for cls in classes]

    def want(self, params: SamplingParams, prompt: Sequence[int]) -> bool:
        try:
            return bool(params.logits_processors or (self._instances and self._fill(_SPARE_SLOT, params, prompt, ())))
        except RequestError:
            return True  # to fail where the request can be told

    def draw(
        self,
        sequence: Hashable,
        params: SamplingParams,
        prompt: Sequence[int],
        output: Sequence[int],
        logits: Row,
        draws: Sequence[Draw],
    ) -> StepResult:
        """Raises RequestError if a processor fails."""
        return result_of(draw_processed(logits, draws, partial(self._process, sequence, params, prompt, output)))

    def _process(
        self, sequence: Hashable, params: SamplingParams, prompt: Sequence[int], output: Sequence[int], row: Row
    ) -> Row:
        """What was minus infinity stays so, or a grammar would be handed a token that it does not allow."""
        logits = torch.from_numpy(row.copy())
        for function in params.logits_processors or ():
            tokens = (list(prompt), list(output)) if _takes_the_prompt(function) else (list(output),)
            logits = _checked(function, _guarded(function, function, *tokens, logits), logits)
        if self._instances:
            slot, logits = self._slot_of(sequence, params, prompt, output), logits[None]
            context = _context(slot.number, (output or prompt)[-1], len(prompt) + len(output))
            for instance in slot.active:
                logits = _checked(type(instance), _guarded(type(instance), instance.apply, logits, context), logits)
        processed: Row = np.where(row == -np.inf, row, logits.numpy().reshape(-1))
        if not processed.max() > -np.inf:
            raise RequestError("the logits processors gave NaN, or left no token to choose")
        return processed

    def _slot_of(
        self, sequence: Hashable, params: SamplingParams, prompt: Sequence[int], output: Sequence[int]
    ) -> _Slot:
        if (slot := self._slots.pop(sequence, None)) is None:
            free = set(range(1, self._state.max_num_reqs)).difference(slot.number for slot in self._slots.values())
            number = min(free) if free else self._slots.pop(next(iter(self._slots))).number
            slot = _Slot(number, self._fill(number, params, prompt, output))
        elif output:
            length = len(prompt) + len(output)
            self._state.all_token_ids[slot.number, length - 1], self._state.total_len[slot.number] = output[-1], length
        self._slots[sequence] = slot
        return slot

    def release(self, sequence: Hashable) -> None:
        self._slots.pop(sequence, None)

    def release_all(self) -> None:
        self._slots.clear()

    def _fill(
        self, number: int, params: SamplingParams, prompt: Sequence[int], output: Sequence[int]
    ) -> list[LogitsProcessor]:
        state, tokens = self._state, [*prompt, *output]
        state.all_token_ids.numpy()[number, : len(tokens)] = tokens
        state.prompt_len[number], state.prefill_len[number], state.total_len[number] = len(prompt), *[len(tokens)] * 2
        active = [one for one in self._instances if _guarded(type(one), one.add_request, number, params)]
        for one in self._instances:
            _guarded(type(one), one.apply_staged_writes)
        return active


def _buffer(*shape: int) -> Tensor:
    array = np.zeros(shape, np.int32)  # which takes memory only where it is written
    tensor = torch.from_numpy(array)
    vars(tensor).update(gpu=torch.from_numpy(array), np=array)
    return tensor


def _context(slot: int, token: int, length: int) -> LogitsContext:
    slots = np.array([slot], np.int32)
    return LogitsContext(
        expanded_idx_mapping=torch.from_numpy(slots),
        idx_mapping=torch.from_numpy(slots),
        idx_mapping_np=slots,
        expanded_local_pos=torch.zeros(1, dtype=torch.int32),
        input_ids=torch.tensor([token], dtype=torch.int32),
        pos=torch.tensor([length - 1]),
        seq_lens_upper_bound_np=np.array([length], np.int32),
    )


def _takes_the_prompt(function: Callable[..., Any]) -> bool:
    parameters = _guarded(function, inspect.signature, function).parameters.values()
    return bool(sum(one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in parameters) == 3)


def _name(processor: object) -> str:
    return getattr(processor, "__qualname__", type(processor).__qualname__)


def _guarded(
    processor: object, call: Callable[..., Any], *arguments: Any, error: type[Exception] = RequestError
) -> Any:
    try:
        return call(*arguments)
    except (Exception, SystemExit) as cause:
        raise error(f"the logits processor {_name(processor)} raised {type(cause).__name__}: {cause}") from cause


def _checked(processor: object, result: object, given: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != given.shape:
        found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise RequestError(
            f"the logits processor {_name(processor)} must return logits of {list(given.shape)}, not {found}"
        )
    converted: Tensor = _guarded(processor, result.detach().to, "cpu", torch.float32)
    return converted
