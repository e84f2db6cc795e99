"""The layers that a pooled vector goes through: a classifier, some rows of the output head, or dense modules."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from core_engine.config.pooler import DenseModule, Pooler
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.model.tensors import Linear
from core_engine.model.builder import Builder
from core_engine.model.matrix import Matrix


class PoolingHead:
    """It is small, so every rank runs all of it."""

    def __init__(self, build: Builder, pooler: Pooler, output_head: str) -> None:
        self._dtype = build.weights.activation_dtype
        self._layers: list[Callable[[Tensor], Tensor]] = []
        spec = build.spec
        if pooler.logit_tokens:
            self._add_logits(build, output_head, list(pooler.logit_tokens))
        if pooler.reads_classifier:
            read = partial(build.weights.matrix, precise=True)
            if spec.classifier.hidden:
                self._add(build, read(spec.classifier.hidden, (spec.width, spec.width)), cap=1)
            self._add(build, read(spec.classifier.output, (pooler.width, spec.width)))
        for module in pooler.dense:
            self._add(build, self._read(build, module), cap=1 if module.tanh else None)

    def __call__(self, pooled: Tensor) -> Tensor:
        for layer in self._layers:
            pooled = layer(pooled.to(self._dtype))
        return pooled.float()

    def _add(self, build: Builder, matrix: Matrix, *, multiplier: float = 1, cap: float | None = None) -> None:
        """A cap of 1 is tanh."""
        linear, kernels = build.operations.function(matrix), build.kernels

        def run(x: Tensor) -> Tensor:
            out = linear(x).mul_(multiplier)
            if cap:
                kernels.soft_cap(x=out, cap=cap)
            return out

        self._layers.append(run)

    def _add_logits(self, build: Builder, head: str, tokens: list[int]) -> None:
        spec, weights = build.spec, build.weights
        shape = spec.vocab_size, spec.width
        if spec.tied and not weights.checkpoint.under(head):
            matrix = Matrix(head, shape, weights.table(build.root + spec.embedding, shape), None)
        else:
            matrix = weights.matrix(Linear(head), shape, precise=True)
        self._add(build, matrix.select(tokens), multiplier=spec.logit_multiplier, cap=spec.logit_cap)
        if len(tokens) == 2:
            self._layers.append(lambda logits: logits[:, :1].float() - logits[:, 1:])

    def _read(self, build: Builder, module: DenseModule) -> Matrix:
        model, shape = build.setup.model, (module.outputs, module.inputs)
        tensors = build.weights.modules[module.folder]
        expected = {"linear.weight": shape} | ({"linear.bias": shape[:1]} if module.bias else {})
        if (found := {name: tuple(tensor.shape) for name, tensor in tensors.items()}) != expected:
            raise ConfigError(
                f"{module.folder} of '{model.source}' holds {found}, and its config.json calls for {expected}"
            )
        bias = tensors["linear.bias"].to(self._dtype) if module.bias else None
        return Matrix(module.folder, shape, tensors["linear.weight"].to(getattr(torch, model.dtype)), bias)
