"""A transformers model behind the interface of our own decoder."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import ConfigError, EngineError, Unsupported, lacking
from core_engine.contracts.model.spec import TransformersSpec
from core_engine.loaders.files import first_line
from core_engine.model.adapters import AdapterSites
from core_engine.model.caches import Caches
from core_engine.model.fallback import attention as interface
from core_engine.model.fallback.modules import initialize_buffers, load_modules
from core_engine.model.fallback.names import decoder_of
from core_engine.model.inputs import Inputs
from core_engine.model.operations import Operations
from core_engine.model.unread import refuse_unread

_INSPECTED_TOKENS = 4


class _ReachedTheHead(Exception):
    pass


class FallbackModel:
    """A step's tokens go in as one sequence. Their positions and our attention keep the real sequences apart.

    The model's own forward pass runs twice, since it may do anything around its decoder: up to its head for the step's
    tokens, and with the decoder left out for the rows that need logits.
    """

    recordable = False
    adapters: AdapterSites | None = None

    def __init__(
        self,
        spec: TransformersSpec,
        config: Any,
        setup: ModelSetup,
        operations: Operations,
        caches: Caches,
        inputs: Inputs,
    ) -> None:
        self._spec, self._caches, self._inputs, self._ranks = spec, caches, inputs, operations.ranks
        self._head_input: Tensor | None = None
        checkpoint, model_type = operations.weights.checkpoint, setup.model.model_type
        try:
            self._model = _weightless(config, setup, operations.weights.activation_dtype)
            load_modules(self._model, operations)
            refuse_unread(checkpoint)
            self._configs = {id(m.config): m.config for m in self._model.modules() if hasattr(m, "config")}.values()
            decoder = decoder_of(self._model)
            self._decode, decoder.forward = decoder.forward, self._decoder_forward
            self._model.get_output_embeddings().register_forward_pre_hook(self._before_the_head)
            self._inspect(setup, operations)
        except Unsupported as need:
            raise lacking(model_type, str(need)) from None
        except (EngineError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if wanted := interface.need_behind(error):
                raise lacking(model_type, wanted) from None
            remedy = "\n  fix: leave out trust_remote_code, if transformers has this architecture"
            raise ConfigError(
                f"the architecture '{model_type}' cannot run on core-engine's attention and kernels: "
                f"{type(error).__name__}: {first_line(error)}{remedy * setup.model.trust_remote_code}"
            ) from error

    def forward(self, count: int) -> None:
        attend = interface.Attend(self._spec.caches, self._caches, self._ranks, self.hidden.dtype)
        self.hidden[:count] = self._states(
            self._inputs.token_ids.rows(count), self._inputs.positions.rows(count), attend
        )

    begin = forward

    def conclude(self, rows: Tensor) -> None:
        """transformers' modules cannot stop part of the way, so `begin` has done it all."""

    def logits(self, hidden: Tensor, out: Tensor, adapter_slots: Tensor | None = None) -> None:
        self._head_input = hidden[None]
        self._decoded.last_hidden_state = self._decoded_row.expand(1, len(hidden), -1)
        token_ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
        out.copy_(self._model(input_ids=token_ids, use_cache=False, return_dict=True).logits[0])

    def _states(self, token_ids: Tensor, positions: Tensor | None, attend: Callable[..., Tensor]) -> Tensor:
        interface.answer_with(self._configs, attend)
        self._head_input = None
        given = {} if positions is None else {"position_ids": positions[None].long()}
        with suppress(_ReachedTheHead):
            self._model(input_ids=token_ids[None].long(), use_cache=False, return_dict=True, **given)
            raise Unsupported("an output head that is never called as a module")
        return self._reached[0]

    def _decoder_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._head_input is None:
            self._decoded = self._decode(*args, **kwargs)
            self._decoded_row = torch.zeros_like(self._decoded.last_hidden_state[:, :1])
        return self._decoded

    def _before_the_head(self, _: Any, inputs: tuple[Tensor]) -> Tensor:
        if self._head_input is None:
            self._reached = inputs[0]
            raise _ReachedTheHead
        return self._head_input

    def _inspect(self, setup: ModelSetup, operations: Operations) -> None:
        """Run a few tokens in several ways, which give the same states only if the model fits our attention."""
        count = min(_INSPECTED_TOKENS, setup.max_tokens)
        counting = torch.arange(count, device=operations.kernels.spec.device)
        token_ids, spread = (
            (counting + 1) * size // (count + 1) for size in (self._spec.vocab_size, setup.max_model_len)
        )
        rounding = 0.01 if setup.model.dtype == "float32" else 0.1  # kernels may round a row by its place in a batch

        def states(positions: Tensor | None, shift: int = 0) -> Tensor:
            inspect = interface.Inspect(self._spec.caches, setup.max_model_len)
            moved = None if positions is None else positions.roll(shift)
            result = self._states(token_ids.roll(shift), moved, inspect).roll(-shift, 0).float()
            inspect.require_every_layer()
            return result

        def differ(first: Tensor, second: Tensor, by: float) -> bool:
            return bool((first - second).norm() > by * first.norm())

        if differ(first := states(spread), states(spread, shift=1), rounding):
            raise Unsupported("layers that mix tokens outside attention, or that ignore the positions given")
        if differ(states(counting), states(None), 1e-4):
            raise Unsupported("positions that do not count from zero")
        interface.serve(self._configs)
        self.hidden = self.attended = operations.buffer(first.shape[1])
        self.logits(self.hidden[:1].zero_(), self.hidden.new_empty(1, self._spec.vocab_size))


def _weightless(config: Any, setup: ModelSetup, dtype: torch.dtype) -> Any:
    """The model's modules, with the buffers that no checkpoint holds and no parameter's memory."""
    interface.register()
    files, remote_code = setup.model.files, setup.model.remote_code
    has_towers = not remote_code and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    with files.clean_copy(*(["*.py"] if remote_code else [])) as code, torch.device("meta"):
        config.name_or_path = str(code)  # where transformers looks for the checkpoint's code
        model = (AutoModelForImageTextToText if has_towers else AutoModelForCausalLM).from_config(
            config, dtype=dtype, attn_implementation=interface.INSPECTING, trust_remote_code=remote_code
        )
    initialize_buffers(model)
    return model
