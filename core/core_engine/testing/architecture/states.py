"""The residual stream between a model's sublayers, from our decoder and from transformers."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core_engine.config.model import ModelDescription
from core_engine.config.setup import ModelSetup
from core_engine.contracts.model.feed_forward import CustomPart
from core_engine.contracts.model.spec import ModelSpec, Sublayer
from core_engine.contracts.step import Scoring
from core_engine.contracts.worker import DeviceSpec
from core_engine.runner.dummy_steps import null_step
from core_engine.runner.runner import ModelRunner
from core_engine.testing.subject import Subject


def our_states(subject: Subject, model: ModelDescription, spec: ModelSpec, tokens: list[int]) -> list[Tensor]:
    """Before each sublayer, after the last, and after the final norm: one pass, on the `reference` backends."""
    states: list[Tensor] = []

    def record(x: Tensor) -> Tensor:
        states.append(x.to("cpu", torch.float32, copy=True))
        return torch.zeros_like(x)

    probe = Sublayer(CustomPart(forward=record, tensors=()))
    *layers, last = (replace(layer, sublayers=tuple(_each_after(probe, layer.sublayers))) for layer in spec.layers)
    last = replace(last, sublayers=(*last.sublayers, probe, replace(probe, norm=spec.final_norm)))
    _run(subject, replace(model, spec=replace(spec, layers=(*layers, last))), tokens)
    return states


def their_states(model: Any, tokens: list[int], width: int) -> list[Tensor]:
    """Whatever a module takes or gives that has the stream's shape, since no name is common to all families."""
    states: list[Tensor] = []

    def record(*values: Any) -> None:
        shape = (1, len(tokens), width)
        states.extend(one[0].clone() for one in values if isinstance(one, Tensor) and one.shape == shape)

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            before = module.register_forward_pre_hook(lambda _, a, k: record(*a, *k.values()), with_kwargs=True)
            hooks.enter_context(before)
            hooks.enter_context(module.register_forward_hook(lambda _, inputs, output: record(output)))
        model(input_ids=torch.tensor([tokens]), use_cache=False)
    return states


def _each_after(probe: Sublayer, sublayers: tuple[Sublayer, ...]) -> Iterator[Sublayer]:
    for sublayer in sublayers:
        yield from (probe, sublayer)


def _run(subject: Subject, model: ModelDescription, tokens: list[int]) -> None:
    count, groups, switch = len(tokens), len(model.cache_groups), model.spec.rope_switch
    setup = ModelSetup(
        model=model,
        activation_dtype="float32",
        block_size=count,
        max_sequences=1,
        max_tokens=count,
        max_model_len=count,
        enforce_eager=True,
    )
    token_ids = np.array(tokens, dtype=np.int32)
    step = replace(
        null_step(setup, tokens=count, sequences=1),
        token_ids=token_ids,
        block_tables=tuple(np.array([[1 + group]], dtype=np.int32) for group in range(groups)),
        long_rope=np.array([count > switch], dtype=np.int32) if switch else None,
        scorings=[Scoring(first_row=0, targets=token_ids, num_logprobs=0)],  # or the last layer's end is left out
    )
    worker = subject.find_worker()[1](spec=DeviceSpec(dtype="float32"))
    runner = ModelRunner(
        setup=setup,
        worker=worker,
        attention=subject.reference("attention"),
        kernels=subject.reference("kernels"),
        quantization=None,
    )
    with closing(worker), closing(runner):
        runner.load(show_progress=False)
        runner.allocate(num_blocks=[max(groups, 1)] * len(runner.bytes_per_block()))
        runner.launch(step=step)
        runner.finish()
