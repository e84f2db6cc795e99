"""Cases for quantization methods, made from the samples that a method brings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.features import QUANTIZE_ON_LOAD
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import (
    CustomLinear,
    QuantizationMethod,
    QuantizationSpec,
    QuantizedSample,
    StoredLinear,
)
from core_engine.testing.cases import Case, Skipped, skip_for
from core_engine.testing.subject import Subject
from core_engine.trials import quantization as trial
from core_engine.trials.failures import Failed, require
from core_engine.trials.tensors import constant_factor


def cases(subject: Subject) -> Iterator[Case]:
    method = subject.implementation
    samples = sorted(method.samples(), key=lambda sample: sample.expected.numel())
    if not samples:
        yield Case("samples", partial(require, samples, "`samples` yields nothing, so `read` cannot be checked"))
    for sample in samples:
        name, experiment = sample.layer.name, Experiment(method, sample)
        yield Case(f"reading {name}", experiment.reads_back)
        yield Case(f"sharding {name}", experiment.shards)
        yield Case(f"a dense layer beside {name}", experiment.leaves_dense_layers)
        yield Case(f"{name} in a layer of another size", experiment.refuses_other_sizes)
        for part in sample.layer.tensors:
            yield Case(f"{name} with {part} missing, cut off or not finite", partial(experiment.notices_damage, part))
    for dtype in subject.dtypes:
        for shape in (8, 128), (24, 576), (13, 72):
            yield Case(f"quantizing {list(shape)} on load [{dtype}]", partial(_quantizes, subject, shape, dtype))


@dataclass(frozen=True)
class Experiment:
    method: type[QuantizationMethod]
    sample: QuantizedSample

    def reads_back(self) -> None:
        layer = self.sample.layer
        copies = {part: tensor.clone() for part, tensor in layer.tensors.items()}
        found, expected = self._dense(self._read(replace(layer, tensors=copies))), self.sample.expected.float()
        if wrong := self._difference(found, expected):
            message = f"settings: {dict(self.sample.settings)}\nthe weight {wrong}"
            raise Failed(message, partial(self._diagnose, found, expected))
        for part, tensor in layer.tensors.items():
            require(_same_bytes(copies[part], tensor), f"`read` changed the stored tensor {part}")

    def shards(self) -> None:
        weight, expected = self._read(self.sample.layer), self.sample.expected.float()
        if not isinstance(weight, PackedWeight):
            raise Skipped("only a PackedWeight is sharded")
        outputs, inputs = weight.shape
        rows = [weight.outputs(0, outputs // 2), weight.outputs(outputs // 2, outputs)]
        columns = [weight.inputs(0, inputs // 3), weight.inputs(inputs // 3, inputs)]
        joined = {
            "outputs": self._dense(PackedWeight.stack(rows)),
            "inputs": torch.cat([part.dequantize() for part in columns], dim=1),
        }
        for axis, found in joined.items():
            wrong = self._difference(found, expected)
            require(not wrong, f"split along its {axis} and joined again, the weight {wrong}")

    def leaves_dense_layers(self) -> None:
        dense = replace(self.sample.layer, tensors={"weight": self.sample.expected.half()})
        require(self._read(dense) is None, "`read` must return None for a layer that has only a dense `weight`")

    def refuses_other_sizes(self) -> None:
        layer = self.sample.layer
        self._never_garbage(replace(layer, in_features=2 * layer.in_features), "twice the inputs")
        self._never_garbage(replace(layer, out_features=2 * layer.out_features), "twice the outputs")

    def notices_damage(self, part: str) -> None:
        layer = self.sample.layer
        tensor = layer.tensors[part]
        others = {name: other for name, other in layer.tensors.items() if name != part}
        damaged: dict[str, Mapping[str, Tensor]] = {"missing": others}
        for dim, size in enumerate(tensor.shape):
            damaged[f"cut to half along dimension {dim}"] = {**others, part: tensor.narrow(dim, 0, size // 2).clone()}
        # A `weight` of floats may be codes in disguise, to which NaN is a bit pattern like any other.
        if tensor.is_floating_point() and part != "weight":
            damaged["full of NaN"] = {**others, part: torch.full_like(tensor, torch.nan)}
        for damage, tensors in damaged.items():
            self._never_garbage(replace(layer, tensors=tensors), f"{part} {damage}")

    def _never_garbage(self, layer: StoredLinear, damage: str) -> None:
        """Refusing is right, and so is the true weight. A layer taken for dense is refused by the core."""
        remedy = f"`read` must raise a ConfigError that names the tensor, as in '{layer.name}.scales has shape …'"
        try:
            weight = self._read(layer)
        except ConfigError as error:
            require(layer.name in str(error), f"with {damage}, the error was {str(error)!r}\n{remedy}")
            return
        except Skipped:
            raise
        except Exception as error:
            raise Failed(f"with {damage}, `read` raised {error!r}\n{remedy}") from error
        if weight is not None:
            try:
                right = not self._difference(self._dense(weight, layer), self.sample.expected.float())
            except Exception:
                right = False
            require(right, f"with {damage}, `read` returned a wrong weight\n{remedy}")

    def _read(self, layer: StoredLinear) -> PackedWeight | CustomLinear | None:
        spec = QuantizationSpec(settings=self.sample.settings)
        skip_for(self.method.unsupported(spec=spec))
        return trial.read(self.method(spec=spec), layer)

    def _dense(self, weight: PackedWeight | CustomLinear | None, layer: StoredLinear | None = None) -> Tensor:
        return trial.dense(weight, layer or self.sample.layer)

    def _difference(self, found: Tensor, expected: Tensor) -> str | None:
        return trial.difference(self.sample, found, expected)

    def _diagnose(self, found: Tensor, expected: Tensor) -> str | None:
        if found.shape != expected.shape:
            return None
        if not self._difference(found, (factor := constant_factor(found, expected)) * expected):
            return f"wrong scale: the weight is {factor:.4g} times what it should be"
        if not self._difference(found.flatten().sort()[0], expected.flatten().sort()[0]):
            return "the right values are in the wrong places: look at the order in which codes are unpacked"
        weight = self._read(self.sample.layer)
        if isinstance(weight, PackedWeight) and weight.zeros is not None:
            for shift in 1, -1:
                if not self._difference(replace(weight, zeros=weight.zeros.float() + shift).dequantize(), expected):
                    return "zero points are off by one"
        return None


def _quantizes(subject: Subject, shape: tuple[int, int], dtype: str) -> None:
    if not subject.claims(QUANTIZE_ON_LOAD):
        raise Skipped(f"{QUANTIZE_ON_LOAD} is not claimed")
    spec = QuantizationSpec(settings={}, on_load=True)
    skip_for(subject.implementation.unsupported(spec=spec))
    try:
        trial.quantizes(subject.implementation(spec=spec), shape, dtype)
    except ConfigError as refusal:
        raise Skipped(str(refusal)) from refusal


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    return first.flatten().contiguous().view(torch.uint8).equal(second.flatten().contiguous().view(torch.uint8))
