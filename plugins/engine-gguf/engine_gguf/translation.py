"""What a family fills in: transformers' settings and tensors, from llama.cpp's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from core_engine.plugin import ConfigError
from torch import Tensor

from engine_gguf.files import Contents
from engine_gguf.views import View, check_type, misshapen

Change = Callable[[Tensor], Tensor]

_MOST_LAYERS = 1024
_MOST_EXPERTS = 2**16
"""In all the layers together."""
_TOWERS = ("v.", "a.", "mm.")


class Translation:
    """Tensors go from `pending`, under the file's names, to `views`, under transformers'.

    A module's name, such as "attn_q", stands for its weight and its bias in every layer that has them.
    """

    def __init__(self, contents: Contents, architecture: str) -> None:
        self.source, self.keys = contents.metadata.source, contents.metadata.under(f"{architecture}.")
        blocks = self.keys.size("block_count", most=min(_MOST_LAYERS, len(contents.tensors)))
        self.layers: int = blocks - self.keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
        beside = (*_TOWERS, *(f"blk.{layer}." for layer in range(self.layers, blocks)))
        self.pending = {name: View(info) for name, info in contents.tensors.items() if not name.startswith(beside)}
        for view in self.pending.values():
            check_type(self.source, view.info)
        self.experts: int = (
            self.keys.size("expert_count", most=_MOST_EXPERTS // self.layers)
            if self.having("ffn_gate_inp.weight")
            else 0
        )
        self.views: dict[str, View] = {}
        self.computed: dict[str, Callable[[], Tensor]] = {}
        self.settings: dict[str, Any] = {}

    def set(self, **settings: Any) -> None:
        self.settings |= settings

    def having(self, tensor: str) -> list[int]:
        """The layers in which it is still pending."""
        return [layer for layer in range(self.layers) if f"blk.{layer}.{tensor}" in self.pending]

    def view(self, name: str, *, dimensions: int) -> View:
        if name not in self.pending:
            raise ConfigError(f"'{self.source}' lacks the tensor {name}\n  fix: download or convert the model again")
        if len((view := self.pending[name]).shape) != dimensions:
            raise misshapen(self.source, view.info)
        return view

    def take(self, name: str, *, dimensions: int) -> View:
        self.view(name, dimensions=dimensions)
        return self.pending.pop(name)

    def one(self, theirs: str, ours: str, change: Change | None = None) -> None:
        """A tensor by its whole name, if the file has it."""
        if view := self.pending.pop(theirs, None):
            self.views[ours] = replace(view, change=change)

    def tensors(self, theirs: str, ours: str, change: Change | None = None) -> None:
        for layer in range(self.layers):
            self.one(f"blk.{layer}.{theirs}", f"model.layers.{layer}.{ours}", change)

    def modules(self, names: Mapping[str, str], change: Change | None = None) -> None:
        """`change` is for the weights. With "{}" for an expert's number in ours, theirs is a stack of experts."""
        for theirs, ours in names.items():
            if "{}" in ours:
                self._unstack(theirs, ours)
            else:
                self.tensors(f"{theirs}.weight", f"{ours}.weight", change)
                self.tensors(f"{theirs}.bias", f"{ours}.bias")

    def _unstack(self, theirs: str, ours: str) -> None:
        for layer, part, name in self._parts(theirs):
            stack = self.take(name, dimensions=3 if part == "weight" else 2)
            if stack.info.shape[0] != self.experts:
                raise misshapen(self.source, stack.info)
            for expert in range(self.experts):
                self.views[f"model.layers.{layer}.{ours.format(expert)}.{part}"] = replace(stack, expert=expert)

    def halve_experts(self, fused: str, first: str, second: str) -> None:
        for layer in self.having(f"{fused}.weight"):
            stack = self.take(f"blk.{layer}.{fused}.weight", dimensions=3)
            if stack.info.shape[1] % 2:
                raise misshapen(self.source, stack.info)
            for name, rows in zip((first, second), torch.arange(stack.info.shape[1]).chunk(2), strict=True):
                self.pending[f"blk.{layer}.{name}.weight"] = replace(stack, rows=rows)

    def cut(self, fused: str, rows: Mapping[str, Tensor], layers: Iterable[int] | None = None) -> None:
        """Into pending modules, each with these of its rows. Together they must be all."""
        for layer, part, name in self._parts(fused, layers):
            whole = self.pending.pop(name)
            if whole.shape[0] != sum(map(len, rows.values())):
                raise misshapen(self.source, whole.info)
            self.pending |= {f"blk.{layer}.{one}.{part}": whole.select(its, self.source) for one, its in rows.items()}

    def reorder(self, module: str, rows: Tensor) -> None:
        self.cut(module, {module: rows})

    def _parts(self, module: str, layers: Iterable[int] | None = None) -> Iterator[tuple[int, str, str]]:
        for layer in range(self.layers) if layers is None else layers:
            for part in ("weight", "bias"):
                if (name := f"blk.{layer}.{module}.{part}") in self.pending:
                    yield layer, part, name

    def finish(self) -> None:
        """What is left would change the answers, for all that is known of it."""
        self.keys.finish()
        if self.pending:
            raise ConfigError(
                f"'{self.source}' holds the tensor {next(iter(self.pending)):.80}, which engine-gguf does not know in "
                "this architecture\n  fix: give the model in transformers' format"
            )
