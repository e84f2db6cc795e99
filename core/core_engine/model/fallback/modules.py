"""Gives a weightless transformers model its weights: matrices to our kernels, the small rest to its own modules."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from core_engine.contracts.errors import ConfigError, Unsupported
from core_engine.contracts.model.tensors import Linear
from core_engine.contracts.quantization import CustomLinear
from core_engine.model.fallback.experts import experts_module
from core_engine.model.fallback.names import Names, decoder_of
from core_engine.model.operations import Operation, Operations


class _Linear(nn.Module):
    def __init__(self, operation: Operation, outputs: int, like: Tensor) -> None:
        super().__init__()
        self._operation, self._outputs = operation, outputs
        self.weight = like  # models ask a weight for its type and device

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous()
        out = rows.new_empty(len(rows), self._outputs)
        self._operation(rows, out)
        return out.view(*x.shape[:-1], self._outputs)


class _Embedding(nn.Embedding):
    """Takes nn.Embedding's place among a module's base classes, as subclasses scale what it returns."""

    lookup: Operation

    def forward(self, token_ids: Tensor) -> Tensor:
        out = self.weight.new_empty(token_ids.numel(), self.embedding_dim)
        self.lookup(token_ids.flatten().int(), out)
        return out.view(*token_ids.shape, -1)


def initialize_buffers(model: Any) -> None:
    """Of a model on the meta device, since no checkpoint holds some of them. It is left ready for inference."""
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    model.eval()


def load_modules(model: Any, operations: Operations) -> None:
    """Towers for images and sound stay without weights."""
    _Loader(model, operations, [decoder_of(model)]).load()


def load_tower(model: Any, parts: list[nn.Module], operations: Operations) -> None:
    """Only these parts get weights, whole on every rank, and none is quantized on load."""
    _Loader(model, operations, parts).load_whole(parts)


class _Loader:
    def __init__(self, model: Any, operations: Operations, parts: list[nn.Module]) -> None:
        self._model, self._operations, self._weights = model, operations, operations.weights
        self._names = Names(model, operations.weights.checkpoint, parts)
        self._device = operations.kernels.spec.device
        self._like = torch.empty(0, dtype=operations.weights.activation_dtype, device=self._device)

    def load(self) -> None:
        model = self._model
        names = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
            raise Unsupported("an embedding or an output head of its own kind")
        has_towers = model.config.get_text_config(decoder=True) is not model.config
        needed = set((decoder_of(model) if has_towers else model).modules()) - {embedding, head}
        self._linears = {
            name: self._names.linear(Linear(name, bias=module.bias is not None, transposed=type(module) is Conv1D))
            for module, name in names.items()
            if module in needed and type(module) in (nn.Linear, Conv1D)
        }
        self._fill_vocabulary(embedding, names[embedding], head, names[head])
        for module, name in names.items():
            if module not in needed:
                continue
            if name in self._linears:
                model.set_submodule(name, self._linear(module, name))
            elif hasattr(module, "has_gate"):  # transformers marks its stacks of experts so
                model.set_submodule(name, experts_module(module, name, self._operations))
                needed -= set(module.modules())
            else:
                self._fill_own_tensors(module, name)

    def load_whole(self, parts: list[nn.Module]) -> None:
        needed = {module for part in parts for module in part.modules()}
        for name, module in list(self._model.named_modules()):
            if module in needed and type(module) is nn.Linear:
                linear = self._names.linear(Linear(name, bias=module.bias is not None))
                matrix = self._weights.matrix(linear, (module.out_features, module.in_features), precise=True)
                operation = _in_steps(self._operations.linear(matrix), self._operations.kernels.spec.max_tokens)
                self._model.set_submodule(name, _Linear(operation, module.out_features, self._like))
            elif module in needed:
                self._fill_own_tensors(module, name)

    def _fill_vocabulary(self, embedding: Any, embedding_name: str, head: nn.Linear, head_name: str) -> None:
        if embedding.weight.shape[0] != head.out_features:
            raise Unsupported("an embedding and a head with different vocabularies")
        lookup, project = self._operations.vocabulary(
            embedding_name,
            head_name,
            (head.out_features, head.in_features),
            tied=head.weight is embedding.weight,
            bias=head.bias is not None,
        )
        self._model.set_submodule(head_name, _Linear(project, head.out_features, self._like))
        kind = type(embedding)
        embedding.__class__ = _Embedding if kind is nn.Embedding else type(kind.__name__, (kind, _Embedding), {})
        del embedding.weight
        embedding.weight, embedding.lookup = self._like, lookup
        self._fill_own_tensors(embedding, embedding_name)

    def _linear(self, module: Any, name: str) -> _Linear:
        linear = self._linears[name]
        outputs, inputs = module.weight.T.shape if linear.transposed else module.weight.shape
        linears = [linear]
        if name.endswith(".gate_up_proj") and not self._weights.checkpoint.under(name):  # stored apart
            linears = [replace(linear, name=name.replace("gate_up_proj", half)) for half in ("gate_proj", "up_proj")]
        parts = [self._weights.matrix(part, (outputs // len(linears), inputs)) for part in linears]
        return _Linear(self._operations.gathered_linear(*parts), outputs, self._like)

    def _fill_own_tensors(self, module: nn.Module, name: str) -> None:
        prefix = f"{name}." if name else ""
        for part, parameter in list(module.named_parameters(recurse=False)):
            if parameter.ndim == 3 and self._weights.checkpoint.under(f"{name}.0"):
                raise Unsupported("experts that do not use transformers' interface for them")
            if part == "weight" and parameter.ndim == 2:
                value = self._dense(name, parameter)
            else:
                value = self._weights.tensor(prefix + part, parameter.shape, parameter.dtype)
            setattr(module, part, nn.Parameter(value.to(self._device), requires_grad=False))
        for part, buffer in list(module.named_buffers(recurse=False)):
            if part not in module._non_persistent_buffers_set:
                buffer = self._weights.tensor(prefix + part, buffer.shape, buffer.dtype)
            setattr(module, part, buffer.to(self._device))
        # AWQ scales some activations' outputs down, having scaled the next layer's weights up.
        if self._weights.checkpoint.under(name) == ["scales"] and not hasattr(module, "scales"):
            divisor = self._weights.checkpoint.read(f"{name}.scales").to(self._like)
            if not (divisor.isfinite() & (divisor != 0)).all():
                raise ConfigError(f"the tensor {name}.scales holds values that are zero or not finite")
            module.register_forward_hook(lambda _module, _inputs, output: _scaled_down(output, divisor, name))

    def _dense(self, name: str, like: Tensor) -> Tensor:
        """A matrix that its module multiplies by itself, such as a router's, which a quantizer may have packed."""
        weight = self._weights.matrix(Linear(name), (like.shape[0], like.shape[1]), precise=True).weight
        if isinstance(weight, CustomLinear):
            raise ConfigError(f"{name} must be left dense in this quantization format")
        return (weight if isinstance(weight, Tensor) else weight.dequantize()).to(like.dtype)


def _in_steps(operation: Operation, most_rows: int) -> Operation:
    """An image has more patches than kernels are promised rows."""

    def run(x: Tensor, out: Tensor) -> None:
        for rows, results in zip(x.split(most_rows), out.split(most_rows), strict=True):
            operation(rows, results)

    return run


def _scaled_down(output: Tensor, divisor: Tensor, name: str) -> Tensor:
    """Only a forward pass shows how wide an activation is, and loading makes the first."""
    if divisor.shape != output.shape[-1:]:
        raise ConfigError(
            f"the tensor {name}.scales has shape {list(divisor.shape)}, but config.json calls for [{output.shape[-1]}]"
        )
    return output / divisor
