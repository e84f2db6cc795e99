"""Refuses a checkpoint that holds more of a model than was loaded, as the answers would be another model's."""

import re

from core_engine.contracts.errors import ConfigError
from core_engine.contracts.quantization import ACTIVATION_SCALES
from core_engine.model.checkpoint import Checkpoint

_BLOCK = re.compile(r".*?\.\d+\.")
HEADS = ("score.", "classifier.", "qa_outputs.", "lm_head.")
# Tables and masks that are computed.
_HARMLESS = re.compile(r"rotary_emb\.|inv_freq$|\b(attn|attention)\.(bias|masked_bias|causal_mask)$|_extra_state$")


def refuse_unread(checkpoint: Checkpoint, unused: tuple[str, ...] = ()) -> None:
    """Parts that lie beside the language model, such as a vision tower or a value head, may stay unread."""
    read, unread = checkpoint.accounted, checkpoint.unaccounted()
    parts = (*HEADS, *{_part(name) for name in read})
    left_out = [
        name
        for name in unread
        if name.startswith(parts)
        and not name.startswith(unused)
        and not _HARMLESS.search(name)
        and not ACTIVATION_SCALES.search(name)
        and not (name.endswith(".bias") and not checkpoint.read(name).any())
    ]
    if left_out:
        others = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
        raise ConfigError(
            f"'{checkpoint.source}' holds the tensor {left_out[0]}{others}, which the model in its config.json does "
            "not have\n  fix: restore the config.json that the weights were saved with, pass trust_remote_code=True "
            "if they come with code that you trust, or remove the tensors if they are left over"
        )


def _part(name: str) -> str:
    """The numbered block that a tensor is in, or else its module."""
    block = _BLOCK.match(name)
    return block[0] if block else name.rpartition(".")[0] + "."
