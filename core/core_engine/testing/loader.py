"""Cases for loaders, made from the samples that a loader writes."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from core_engine.config.args import EngineArgs
from core_engine.config.model import ModelDescription
from core_engine.contracts.errors import ConfigError
from core_engine.contracts.loader import Loader, LoaderSample
from core_engine.contracts.model.tensors import Linear
from core_engine.contracts.packed import PackedWeight
from core_engine.contracts.quantization import CustomLinear, QuantizationSpec
from core_engine.engine.llm import LLM
from core_engine.model.checkpoint import Checkpoint
from core_engine.model.lowering import Lowering
from core_engine.model.weights import Weights
from core_engine.registry.description import describe_model
from core_engine.registry.loaders import choose_loader
from core_engine.testing.cases import Case, Skipped
from core_engine.testing.subject import Subject
from core_engine.trials.failures import Failed, require
from core_engine.trials.tensors import TOLERANCES, difference


def cases(subject: Subject) -> Iterator[Case]:
    with TemporaryDirectory() as scratch:
        samples = list(subject.implementation.samples(folder=Path(scratch)))
        if not samples:
            yield Case("samples", partial(require, samples, "`samples` yields nothing, so nothing can be checked"))
        for sample in samples:
            experiment = Experiment(subject, sample)
            yield Case(f"finding {sample.name}", experiment.is_found)
            yield Case(f"the configuration of {sample.name}", experiment.reads_settings)
            yield Case(f"the tokenizer of {sample.name}", experiment.tokenizes)
            yield Case(f"the tensors of {sample.name}", experiment.reads_tensors)
            yield Case(f"{sample.name} with a file missing or cut off", experiment.notices_damage)
            yield Case(f"generating from {sample.name}", experiment.generates)


@dataclass(frozen=True)
class Experiment:
    subject: Subject
    sample: LoaderSample

    def is_found(self) -> None:
        descriptor, loader = self.subject.descriptor, self._open(self.sample.path)
        files = loader.spec.files
        found, named = set(files.names(*descriptor.weight_files)), loader.file_names()
        require(found, f"no file fits the descriptor's `weight_files`, {descriptor.weight_files}")
        require(found & set(named), f"`file_names` gives {named}, so a batch would resume on other weights")
        require(all(map(files.path, named)), f"`file_names` gives {named}, and not all of them exist")

    def reads_settings(self, path: Path | None = None) -> None:
        config = self._open(path or self.sample.path).config()
        for name, expected in self.sample.settings.items():
            require((found := getattr(config, name, None)) == expected, f"{name} is {found!r}, not {expected!r}")

    def tokenizes(self, path: Path | None = None) -> None:
        tokenizer = self._open(path or self.sample.path).tokenizer(options={"truncation_side": "left"})
        require(tokenizer.truncation_side == "left", "`options` did not reach the tokenizer")
        for text, ids in self.sample.token_ids.items():
            require((found := tokenizer.encode(text)) == list(ids), f"{text!r} becomes {found}, not {list(ids)}")
            decoded = tokenizer.decode(ids, skip_special_tokens=True)
            require(decoded == text, f"the ids of {text!r} decode to {decoded!r}")

    def reads_tensors(self, path: Path | None = None) -> None:
        model = self._describe(path or self.sample.path)
        stored = self.subject.implementation(spec=model.loader_spec).tensors()
        with Checkpoint(stored, model.source, show_progress=False) as checkpoint:
            weights = self._weights(model, checkpoint)
            for name, expected in self.sample.tensors.items():
                wrong = difference(_read(weights, name, expected.shape), expected.float(), TOLERANCES["float32"])
                require(not wrong, f"{name} {wrong}")
                if name in checkpoint:
                    checkpoint.read(name).zero_()
                    require(checkpoint.read(name).any() == expected.any(), f"two reads of {name} share their memory")
            require(not (others := checkpoint.unaccounted()), f"it has tensors that the sample lacks: {others[:5]}")

    def notices_damage(self) -> None:
        """Refusing is right, and so is the true model, if the file was not needed."""
        loader = self._open(self.sample.path)
        folder = loader.spec.files.folder
        for name in set(loader.file_names()).intersection(
            loader.spec.files.names(*self.subject.descriptor.weight_files)
        ):
            whole = (folder / name).read_bytes()
            for damage, size in {"missing": None, "empty": 0, "cut to half": len(whole) // 2}.items():
                with TemporaryDirectory() as scratch:
                    copy = shutil.copytree(folder, Path(scratch, "model"))
                    (copy / name).unlink() if size is None else (copy / name).write_bytes(whole[:size])
                    if (path := copy / loader.spec.selector).exists():
                        self._never_garbage(path, f"{name} {damage}")

    def _never_garbage(self, path: Path, damage: str) -> None:
        try:
            with suppress(ConfigError):
                self.reads_settings(path)
                self.reads_tensors(path)
        except Exception as error:
            raise Failed(f"with {damage}: {error!r}\nit must raise a ConfigError that names the file") from error

    def generates(self) -> None:
        name, device = self.subject.descriptor.name, self.subject.find_worker()[0].name
        if not self.sample.token_ids:
            raise Skipped("the sample has no text")
        text, ids = next(iter(self.sample.token_ids.items()))
        with LLM(str(self.sample.path), load_format=name, device=device, kv_cache_memory_bytes=1 << 22) as llm:
            [result] = llm.generate(text, use_tqdm=False)
        require(result.prompt_token_ids == list(ids) and result.outputs[0].token_ids, "the engine gave no answer")

    def _open(self, path: Path) -> Loader:
        _, spec = choose_loader(self.subject.registry, str(path), load_format=self.subject.descriptor.name)
        loader: Loader = self.subject.implementation(spec=spec)
        return loader

    def _describe(self, path: Path) -> ModelDescription:
        return describe_model(
            EngineArgs(model=str(path), load_format=self.subject.descriptor.name), self.subject.registry
        )

    def _weights(self, model: ModelDescription, checkpoint: Checkpoint) -> Weights:
        spec, name = QuantizationSpec(settings=model.quantization_settings), model.quantization
        return Weights(
            checkpoint=checkpoint,
            method=self.subject.registry.load("quantization", name)(spec=spec) if name else None,
            method_name=name,
            dtype=torch.float32,
            activation_dtype=torch.float32,
            lowering=Lowering(frozenset()),
        )


def _read(weights: Weights, name: str, shape: torch.Size) -> Tensor:
    if len(shape) != 2 or not name.endswith(".weight"):
        return weights.tensor(name, shape, torch.float32)
    weight = weights.matrix(Linear(name.removesuffix(".weight")), (shape[0], shape[1])).weight
    if isinstance(weight, CustomLinear):
        return weight.forward(torch.eye(shape[1])).T
    return weight.dequantize() if isinstance(weight, PackedWeight) else weight
