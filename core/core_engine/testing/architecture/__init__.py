"""Cases for architectures: tiny random checkpoints, run through the plugin and through transformers."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from core_engine.contracts.architecture import ArchitectureSpec
from core_engine.contracts.errors import ConfigError, EngineError, Unsupported
from core_engine.logs import show_logs
from core_engine.testing.architecture import encoders
from core_engine.testing.architecture.checkpoints import write_checkpoint
from core_engine.testing.architecture.comparison import compare, require_reference
from core_engine.testing.architecture.diagnosis import likely_cause, stored_tensors
from core_engine.testing.architecture.variants import Variant, variants
from core_engine.testing.cases import Case, Skipped
from core_engine.testing.subject import Subject
from core_engine.trials.failures import Failed


def cases(subject: Subject) -> Iterator[Case]:
    """In float32 whatever the subject's dtypes: a description has none, and fewer bits would hide its mistakes."""
    worker, _ = subject.find_worker()
    with _quietly():
        found = list(variants(subject.descriptor.model_types, subject.implementation.samples()))
    with TemporaryDirectory() as scratch:  # it outlasts a case, for the diagnosis
        for number, variant in enumerate(found):
            check = _encoder_agrees if variant.is_encoder else _agrees
            yield Case(variant.name, partial(check, subject, variant, Path(scratch, str(number)), worker.name))


def _encoder_agrees(subject: Subject, variant: Variant, folder: Path, device: str) -> None:
    with _quietly():
        try:
            encoders.agrees(
                variant.model_type, dict(variant.settings), folder, model_impl=subject.descriptor.name, device=device
            )
        except EngineError as error:
            raise Failed(str(error).partition("\n  fix: ")[0]) from error


def _agrees(subject: Subject, variant: Variant, folder: Path, device: str) -> None:
    with _quietly():
        reference = _reference(variant, folder)
        try:
            subject.implementation(spec=ArchitectureSpec(config=reference.config)).describe()
        except Unsupported as need:
            raise Skipped(f"it does not implement {need}") from need
        settings = f"settings: {dict(variant.settings)}\n" if variant.settings else ""
        try:
            comparison = compare(reference, folder, model_impl=subject.descriptor.name, device=device)
        except EngineError as error:
            # The remedy is for the user of a checkpoint, and this one is sound.
            cause = str(error).partition("\n  fix: ")[0].replace(f"'{folder.resolve()}'", "the checkpoint")
            if isinstance(error, ConfigError) and "the tensor " in cause:
                raise Failed(settings + cause, partial(stored_tensors, folder)) from error
            raise Failed(settings + cause) from error
    if not comparison.matches:
        message = f"{settings}logprobs differ from transformers' by {comparison}"
        raise Failed(message, _quietly()(partial(likely_cause, subject, reference, folder)))


def _reference(variant: Variant, folder: Path) -> Any:
    library = f"transformers {transformers.__version__}"
    if variant.model_type not in transformers.CONFIG_MAPPING:
        raise Skipped(f"{library} has no model type {variant.model_type!r}")
    try:
        require_reference(model := write_checkpoint(variant.config(), folder))
    except Exception as error:
        cause = f"{library} cannot run it at a tiny size: {type(error).__name__}: {' '.join(str(error).split())}"
        if variant.is_sample and not isinstance(error, ImportError):
            raise Failed(f"settings: {dict(variant.settings)}\n{cause}") from error
        raise Skipped(cause) from error
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Progress bars and start-up lines would bury the results."""
    show_logs()  # or it would take the level below for the user's own
    with ExitStack() as restore:
        for name in "core_engine", "transformers":
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if transformers.logging.is_progress_bar_enabled():
            restore.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        yield
