"""Drives a backend through a scenario as the model runner would."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from core_engine.contracts.attention import NULL_BLOCK, AttentionBackend, AttentionSpec
from core_engine.contracts.worker import Worker
from core_engine.trials.attention.layout import Chunk, Layout, make_batch
from core_engine.trials.attention.scenario import Scenario
from core_engine.trials.attention.tokens import Output, draw_sinks, draw_tokens, gather
from core_engine.trials.failures import require
from core_engine.trials.tensors import Buffers

PADDING = Chunk("padding", 0, 1)


@dataclass(frozen=True, kw_only=True)
class Hazards:
    """What makes a scenario hard. All are on, until a failure is being traced to one of them."""

    strided: bool = True
    scattered: bool = True
    released: bool = True
    poisoned: bool = True
    captured: bool = True


class Player:
    """`recorder` is the worker that captures steps, or None to imitate one."""

    def __init__(
        self,
        implementation: type[AttentionBackend],
        specs: Sequence[AttentionSpec],
        scenario: Scenario,
        hazards: Hazards,
        recorder: Worker | None,
    ) -> None:
        self._spec, self._specs, self._hazards, self._recorder = specs[0], specs, hazards, recorder
        self._layout = Layout(scenario, self._spec.block_size)
        self._sizes = scenario.captured_sizes if hazards.captured else ()
        self._buffers = Buffers(self._spec.device, self._spec.activation_dtype, strided=hazards.strided)
        self._backends = [implementation(spec=spec) for spec in specs]
        require(self._backends[0].bytes_per_block() > 0, "bytes_per_block() is not positive")

        self._num_blocks = 1 + len(specs) * self._layout.num_blocks
        ids = list(range(1, self._num_blocks))
        if hazards.scattered:
            ids = ids[::-2] + ids[-2::-2]
        self._ids = [ids[group :: len(specs)] for group in range(len(specs))]
        self._caches = [self._backends[0].allocate_cache(num_blocks=self._num_blocks) for _ in range(scenario.layers)]
        self._layers = [(group, layer) for layer in range(scenario.layers) for group in range(len(specs))]
        generator = torch.Generator().manual_seed(0)
        self._tokens = [draw_tokens(self._layout, self._spec, scenario.query_size, generator) for _ in self._layers]
        self._sinks = [draw_sinks(specs[group], generator) for group, _ in self._layers]

    def play(self) -> list[Output]:
        self._fill_caches(torch.nan if self._hazards.poisoned else 0.0)
        recorded = {size: self._record(size) for size in self._sizes}
        outputs = []
        for number, chunks in enumerate(self._layout.steps, 1):
            self._copy_blocks(chunks)
            rows = sum(chunk.stop - chunk.start for chunk in chunks)
            if size := self._captured_size(rows, len(chunks)):
                operands, run = recorded[size]
            else:
                operands = [self._operands(rows, sinks) for sinks in self._sinks]
                run = partial(self._run_layers, self._backends, operands)
            for tensors, tokens in zip(operands, self._tokens, strict=True):
                for name, values in vars(gather(tokens, chunks)).items():
                    tensors[name][:rows] = values
                tensors["out"].fill_(torch.nan)
            self._plan(chunks, padding=size - rows if size else 0, captured=bool(size))
            run()
            layers = zip(self._layers, operands, self._tokens, self._sinks, strict=True)
            for (group, _), tensors, tokens, sinks in layers:
                found = tensors["out"][:rows].to("cpu", torch.float32, copy=True)
                spec = self._specs[group]
                for chunk, part in zip(chunks, found.split([c.stop - c.start for c in chunks]), strict=True):
                    whole = tokens[chunk.sequence]
                    outputs.append(Output(step=number, spec=spec, chunk=chunk, tokens=whole, sinks=sinks, found=part))
        self._buffers.check_surroundings()
        return outputs

    def _fill_caches(self, filler: float) -> None:
        """Through the backend, since only it knows the layout."""
        spec, backend = self._spec, self._backends[0]
        at_once = min(spec.max_sequences, spec.max_tokens // spec.block_size)
        for first in range(0, self._num_blocks, at_once):
            tables = [[block] for block in range(first, min(first + at_once, self._num_blocks))]
            tensors = self._operands(len(tables) * spec.block_size, self._sinks[0], filler)
            backend.plan(batch=make_batch([Chunk("", 0, spec.block_size)] * len(tables), tables, spec))
            for cache in self._caches:
                backend.run(cache=cache, **tensors)

    def _operands(self, rows: int, sinks: torch.Tensor | None, filler: float = 0.0) -> dict[str, torch.Tensor]:
        spec = self._spec
        heads = {"query": spec.num_heads, "key": spec.num_kv_heads, "value": spec.num_kv_heads, "out": spec.num_heads}
        tensors = {
            name: self._buffers.new(rows, count, spec.head_dim, contiguous_dims=2).fill_(filler)
            for name, count in heads.items()
        }
        return tensors if sinks is None else tensors | {"sinks": sinks.to(spec.device, copy=True)}

    def _copy_blocks(self, chunks: Sequence[Chunk]) -> None:
        if pairs := [pair for ids in self._ids for pair in self._layout.copies(chunks, ids)]:
            sources, targets = np.array(pairs, np.int32).T.copy()
            for cache in self._caches:
                self._backends[0].copy_blocks(cache=cache, sources=sources, targets=targets)

    def _plan(self, chunks: Sequence[Chunk], *, padding: int, captured: bool) -> None:
        for backend, spec, ids in zip(self._backends, self._specs, self._ids, strict=True):
            window = spec.sliding_window if self._hazards.released else None
            tables = [self._layout.table(chunk, ids, window) for chunk in chunks] + [[NULL_BLOCK]] * padding
            batch = make_batch([*chunks, *[PADDING] * padding], tables, self._spec, captured=captured)
            backend.plan(batch=batch)

    def _run_layers(self, backends: Sequence[AttentionBackend], operands: Sequence[dict[str, torch.Tensor]]) -> None:
        for (group, layer), tensors in zip(self._layers, operands, strict=True):
            backends[group].run(cache=self._caches[layer], **tensors)

    def _captured_size(self, rows: int, sequences: int) -> int | None:
        plan = self._recorder.capture_plan() if self._recorder else None
        if rows > sequences and (plan is None or plan.decode_only):
            return None
        return next((size for size in self._sizes if size >= rows), None)

    def _record(self, size: int) -> tuple[list[dict[str, torch.Tensor]], Callable[[], None]]:
        operands = [self._operands(size, sinks) for sinks in self._sinks]
        self._plan([], padding=size, captured=True)
        if self._recorder is None:
            # Like a graph, a shallow copy keeps the tensors and numbers of this plan and sees only changes in place.
            return operands, partial(self._run_layers, [copy(backend) for backend in self._backends], operands)
        return operands, self._recorder.capture(run=partial(self._run_layers, self._backends, operands))
