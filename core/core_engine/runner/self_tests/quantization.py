"""Tries a quantization method, and learns from it which forms of weight the kernels may be given."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from core_engine.config.setup import ModelSetup
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import QuantizationMethod, QuantizationSpec, QuantizedSample
from core_engine.model.matrix import round_to_nearest
from core_engine.trials import quantization as trial
from core_engine.trials.device import Device
from core_engine.trials.failures import Failed, require
from core_engine.trials.kernels.forms import DENSE, Form, form_of
from core_engine.trials.tensors import TOLERANCES, Margin, normal

logger = logging.getLogger(__name__)

_ON_LOAD_SHAPE = 320, 1280


@dataclass(frozen=True)
class Forms:
    usual: Form
    """The likeliest one of this model's layers."""
    head: Form
    others: Sequence[Form]


def try_method(
    method: type[QuantizationMethod], spec: QuantizationSpec, device: Device, margin: Margin
) -> list[PackedWeight]:
    """Returns the weights that it made. Those whose settings are most like the model's come first."""
    if spec.on_load:
        return [trial.quantizes(method(spec=spec), _ON_LOAD_SHAPE, device.dtype)]
    ours, weights = set(_leaves(spec.settings)), []
    for sample in _samples(method):
        its_spec, layer = QuantizationSpec(settings=sample.settings), sample.layer
        if method.unsupported(spec=its_spec):
            continue
        try:
            weight = trial.read(method(spec=its_spec), layer)
        except ConfigError as error:
            raise Failed(f"it refuses its own sample {layer.name!r}: {error}") from error
        if isinstance(weight, PackedWeight):
            weights.append(((-len(ours.intersection(_leaves(sample.settings))), weight.bits != 4), weight))
        least = margin.least if isinstance(weight, PackedWeight) else max(margin.least, TOLERANCES[device.dtype])
        found = trial.dense(weight, layer, device.name, device.activation_dtype)
        wrong = trial.difference(sample, found, sample.expected.float(), replace(margin, least=least))
        require(not wrong, f"its own sample {layer.name!r} is read as a weight that {wrong}")
    return [weight for _, weight in sorted(weights, key=lambda ranked: ranked[0])]


def model_forms(setup: ModelSetup, weights: Sequence[PackedWeight], features: frozenset[str]) -> Forms:
    """As kernels with these features get them."""
    fitted = (weight.within(features) for weight in weights)
    forms = [DENSE if weight is None else form_of(weight) for weight in fitted]
    forms = forms or [DENSE if setup.model.quantization is None else Form(bits=4)]
    head = DENSE
    if setup.quantize_head is not None:
        head = form_of(round_to_nearest(normal(torch.Generator().manual_seed(0), 4, 64), setup.quantize_head))
    return Forms(forms[0], head, [form for form in dict.fromkeys([*forms, head, DENSE]) if form != forms[0]])


def _samples(method: type[QuantizationMethod]) -> list[QuantizedSample]:
    """Making them may take a library that reading a checkpoint does not."""
    try:
        samples, why = list(method.samples()), "it has none"
    except Exception as error:
        samples, why = [], f"{type(error).__name__}: {error}"
    if not samples:
        logger.warning("the quantization method %s is not tested, for want of samples: %s", method.__name__, why)
    return samples


def _leaves(settings: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        yield from _leaves(value) if isinstance(value, Mapping) else [(name, repr(value))]
