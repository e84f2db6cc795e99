"""How a model reads images. transformers' processor and tower do their part, and the decoder does the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ProcessedImage:
    text: Sequence[int | str]
    """What takes the place of the image's marker, as token ids and text. Each `Vision.token_id` in it is one row."""
    inputs: Mapping[str, Any]
    """NumPy arrays, which `Vision.encode` is given as tensors."""
    positions: Any = None
    """For a rope with `axes`: an array of [axes, rows], counted from the first row. The rows must follow each other."""


@dataclass(frozen=True, kw_only=True)
class Vision:
    """Both functions are sent to workers, so each is a module's own function or a `functools.partial` of one."""

    marker_id: int
    """The token that stands for one image in a prompt."""
    token_id: int
    """The token whose embedding a row of the image replaces."""
    process: Callable[[Any], ProcessedImage]
    """Takes an upright RGB image of Pillow's. A ValueError refuses it."""
    modules: tuple[str, ...]
    """Those of transformers' base model that `encode` uses. Only they are given weights."""
    encode: Callable[..., Sequence[Any]]
    """From that model and the inputs to 1 + `added_layers` tensors of [rows, width]. The first are the embeddings."""
    added_layers: int = 0
    """The others are added to the residual stream, one after each of the first layers."""
    looked_up_as: int | None = None
    """The token that `layer_embeddings` looks up for a row, if it is not `token_id`."""
