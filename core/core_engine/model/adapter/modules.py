"""Gives a weightless transformers model its weights: matrices to our kernels, the small rest to its own modules."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from core_engine.config import model_architecture as architecture
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.kernels import Routing
from core_engine.contracts.quantization import CustomLinear
from core_engine.model.layers import Layers, Mixture, Operation

_NEVER_CHOSEN = -1e4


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


class _Experts(nn.Module):
    """The model's own router has chosen; kernels are given logits that lead them to the same choice."""

    def __init__(self, mixture: Mixture, count: int) -> None:
        super().__init__()
        self._mixture, self._count = mixture, count

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, shares = x.contiguous(), top_k_weights.float()
        total = shares.sum(-1, keepdim=True)
        chosen = (shares / total).log().nan_to_num(_NEVER_CHOSEN).clamp(min=_NEVER_CHOSEN).to(x.dtype)
        logits = x.new_full((len(x), self._count), _NEVER_CHOSEN).scatter_(1, top_k_index, chosen)
        out = torch.empty_like(x)
        self._mixture(x, logits, Routing(top_k=top_k_index.shape[1], renormalize=True), out)
        return out.mul_(total)


class Filler:
    def __init__(self, model: Any, layers: Layers) -> None:
        self._model, self._layers, self._weights = model, layers, layers.weights
        self._device = layers.kernels.spec.device
        self._like = torch.empty(0, dtype=layers.weights.activation_dtype, device=self._device)

    def fill(self) -> None:
        names = {module: name for name, module in self._model.named_modules()}
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
            raise architecture.lacking(self._model.config, "an embedding or an output head of its own kind")
        self._fill_vocabulary(embedding, names.pop(embedding), head, names.pop(head))
        for module, name in names.items():
            if type(module) in (nn.Linear, Conv1D):
                self._model.set_submodule(name, self._linear(module, name))
            elif hasattr(module, "has_gate"):  # transformers marks its stacks of experts so
                self._model.set_submodule(name, self._experts(module, name))
            else:
                self._fill_own_tensors(module, name)
        self._model.to(self._device)

    def _fill_vocabulary(self, embedding: Any, embedding_name: str, head: nn.Linear, head_name: str) -> None:
        lookup, project = self._layers.vocabulary(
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
        transposed = isinstance(module, Conv1D)
        outputs, inputs = module.weight.T.shape if transposed else module.weight.shape
        names = [name]
        if name.endswith(".gate_up_proj") and not self._weights.checkpoint.under(name):  # a quantizer took it apart
            names = [name.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")]
        shape, bias = (outputs // len(names), inputs), module.bias is not None
        parts = [self._weights.linear(part, shape, bias=bias, transposed=transposed) for part in names]
        return _Linear(self._layers.gathered_linear(*parts), outputs, self._like)

    def _experts(self, module: Any, name: str) -> _Experts:
        config = self._model.config
        usual = module.has_gate and not module.is_transposed and getattr(module, "is_concatenated", True)
        own_gate = type(module)._apply_gate.__name__ != "_default_apply_gate"
        if not usual or own_gate or set(module.state_dict()) != {"gate_up_proj", "down_proj"}:
            raise architecture.lacking(config, "experts other than plain gated ones")
        count, width, inner = module.down_proj.shape
        mixture = self._layers.experts(
            name, count=count, width=width, inner=inner, activation=architecture.activation(config)
        )
        return _Experts(mixture, count)

    def _fill_own_tensors(self, module: nn.Module, name: str) -> None:
        prefix = f"{name}." if name else ""
        for part, parameter in list(module.named_parameters(recurse=False)):
            if part == "weight" and parameter.ndim == 2:
                value = self._dense(name, parameter)
            else:
                value = self._weights.tensor(prefix + part, parameter.shape, parameter.dtype)
            setattr(module, part, nn.Parameter(value, requires_grad=False))
        for part, buffer in list(module.named_buffers(recurse=False)):
            if part not in module._non_persistent_buffers_set:
                setattr(module, part, self._weights.tensor(prefix + part, buffer.shape, buffer.dtype))
        # AWQ scales some activations' outputs down, having scaled the next layer's weights up.
        if self._weights.checkpoint.under(name) == ["scales"] and not hasattr(module, "scales"):
            divisor = self._weights.checkpoint.read(f"{name}.scales").to(self._like)
            if not (divisor.isfinite() & (divisor != 0)).all():
                raise ConfigError(f"the tensor {name}.scales holds values that are zero or not finite")
            module.register_forward_hook(lambda _module, _inputs, output: _scaled_down(output, divisor, name))

    def _dense(self, name: str, like: Tensor) -> Tensor:
        """A matrix that its module multiplies by itself, such as a router's, which a quantizer may have packed."""
        weight = self._weights.linear(name, (like.shape[0], like.shape[1]), precise=True).weight
        if isinstance(weight, CustomLinear):
            raise ConfigError(f"{name} must be left dense in this quantization format")
        return (weight if isinstance(weight, Tensor) else weight.dequantize()).to(like.dtype)


def _scaled_down(output: Tensor, divisor: Tensor, name: str) -> Tensor:
    """Only a forward pass shows how wide an activation is, and loading makes the first."""
    if divisor.shape != output.shape[-1:]:
        raise ConfigError(
            f"the tensor {name}.scales has shape {list(divisor.shape)}, but config.json calls for [{output.shape[-1]}]"
        )
    return output / divisor
