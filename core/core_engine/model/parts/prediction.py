"""Where a layer for multi-token prediction joins the model that it guesses for."""

from collections.abc import Container

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.model.spec import ModelSpec, MultiTokenPrediction
from core_engine.model.builder import Builder
from core_engine.model.program import Buffer


def join(build: Builder, part: MultiTokenPrediction, embedded: Buffer) -> Buffer:
    """Leaves the layer's input in `embedded`. What it returns is to be filled with each row's hidden state."""
    width = embedded.width
    hidden, both = build.buffer("hidden taken in", width), build.buffer("embedding and hidden", 2 * width)
    hidden.whole.zero_()  # for the rows that pad a step
    build.norm(part.embedding_norm, embedded, both.columns(0, width))
    build.norm(part.hidden_norm, hidden, both.columns(width, 2 * width))
    build.linear(both, embedded, build.matrix(part.projection, width, 2 * width))
    return hidden


def check_stored(spec: ModelSpec, stored: Container[str], source: str) -> None:
    """By its norms, which every format keeps under their own names."""
    assert spec.mtp
    norms = [spec.mtp.final_norm, spec.mtp.embedding_norm, spec.mtp.hidden_norm]
    for norm in norms + [sublayer.norm for sublayer in spec.mtp.layer.sublayers if sublayer.norm]:
        if norm.tensor and not any(root + norm.tensor in stored for root in spec.roots):
            raise ConfigError(
                f"'{source}' has no layer for multi-token prediction: the tensor {norm.tensor} is missing, and "
                "fine-tuning, quantizing and converting often drop it\n"
                '  fix: use the original checkpoint, or the speculative method "ngram" or "draft_model"'
            )
