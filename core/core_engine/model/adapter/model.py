"""A transformers model behind the interface of our own decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from core_engine.config import model_architecture as architecture
from core_engine.config.model_files import first_line
from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import ConfigError, EngineError
from core_engine.model.adapter import attention as interface
from core_engine.model.adapter.modules import Filler
from core_engine.model.adapter.names import rename_for
from core_engine.model.layers import Layers
from core_engine.model.paged import PagedAttention
from core_engine.model.unread import refuse_unread

_INSPECTED_TOKENS = 4


class _Answer:
    """Takes the place of the decoder's forward pass, so that the model's own goes straight on to its head."""

    output: Any = None

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self.output


class AdaptedModel:
    """A step's tokens go in as one sequence. Their positions and our attention keep the real sequences apart."""

    recordable = False

    def __init__(self, config: Any, setup: ModelSetup, layers: Layers, attention: PagedAttention) -> None:
        self._attention, self._ranks, self._scale = attention, layers.ranks, setup.model.attention_scale
        self._answer = _Answer()
        try:
            self._model = _weightless(config, setup, layers.weights.activation_dtype)
            rename_for(self._model, layers.weights.checkpoint)
            Filler(self._model, layers).fill()
            refuse_unread(layers.weights.checkpoint)
            decoder = self._model.get_decoder()
            self._decode, decoder.forward = decoder.forward, self._answer
            self._inspect(setup, layers)
        except (EngineError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ConfigError(
                f"the architecture '{config.model_type}' cannot run on core-engine's attention and kernels: "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error

    def forward(self, token_ids: Tensor, positions: Tensor) -> None:
        attend = interface.Attend(self._attention, self._ranks, self._scale, self.hidden.dtype)
        self.hidden[: len(token_ids)] = self._states(token_ids, positions, attend)

    begin = forward

    def conclude(self, rows: Tensor) -> None:
        """transformers' modules cannot stop part of the way, so `begin` has done it all."""

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """Through the model's own forward pass, which may scale or cap them."""
        self._answer.output.last_hidden_state = hidden[None]
        token_ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
        out.copy_(self._model(input_ids=token_ids, use_cache=False, return_dict=True).logits[0])

    def _states(self, token_ids: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        interface.answer_with(self._model.config, attend)
        self._answer.output = self._decode(
            input_ids=token_ids[None].long(),
            position_ids=positions[None].long(),
            use_cache=False,
            return_dict=True,
        )
        states: Tensor = self._answer.output.last_hidden_state[0]
        return states

    def _inspect(self, setup: ModelSetup, layers: Layers) -> None:
        """Run a few tokens in two orders. Their states differ if anything but attention joins tokens."""
        config, count = self._model.config, min(_INSPECTED_TOKENS, setup.max_tokens)
        token_ids, positions = (
            torch.arange(1, count + 1, device=layers.kernels.spec.device) * size // (count + 1)
            for size in (setup.model.vocab_size, setup.max_model_len)
        )
        results = []
        for shift in (0, 1):
            inspect = interface.Inspect(config, setup)
            results.append(self._states(token_ids.roll(shift), positions.roll(shift), inspect).roll(-shift, 0).float())
            inspect.require_every_layer()
        first, second = results
        rounding = 0.01 if setup.model.dtype == "float32" else 0.1  # kernels may round a row by its place in a batch
        if (first - second).norm() > rounding * first.norm():
            raise architecture.lacking(config, "layers that mix tokens outside attention")
        config._attn_implementation = interface.SERVING
        self.hidden = self.attended = layers.buffer(first.shape[1])
        self.logits(self.hidden[:1].zero_(), self.hidden.new_empty(1, setup.model.vocab_size))


def _weightless(config: Any, setup: ModelSetup, dtype: torch.dtype) -> Any:
    """The model's modules, with the buffers that no checkpoint holds and no parameter's memory."""
    interface.register()
    remote_code = setup.model.trust_remote_code and architecture.has_remote_code(config)
    with setup.model.files.clean_copy(*(["*.py"] if remote_code else [])) as code, torch.device("meta"):
        config.name_or_path = str(code)  # where transformers looks for the checkpoint's code
        model = AutoModelForCausalLM.from_config(
            config,
            dtype=dtype,
            attn_implementation=interface.INSPECTING,
            trust_remote_code=remote_code,
        )
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    return model.eval()
