"""`rope_parameters`, from a file's keys and its tensors of factors."""

import logging
import math
from typing import Any

from engine_gguf.families.usual import FULL, SLIDING
from engine_gguf.translation import Translation
from engine_gguf.views import misshapen

logger = logging.getLogger("core_engine.gguf")

_UNTURNED = 1e20
"""The converter stops a pair from turning by dividing its frequency by a huge factor."""


def rope(t: Translation, *, head_dim: int | None = None, partial: bool = False) -> dict[str, Any]:
    """Only a `partial` family may turn less than the whole head."""
    keys, head_dim = t.keys, head_dim or t.settings["head_dim"]
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": _theta(t, "rope.freq_base")}
    size = keys.size("rope.dimension_count", head_dim, most=head_dim)
    if size != head_dim and not partial:
        raise keys.unsupported("rope.dimension_count")
    if partial:  # transformers rounds the product down
        share = size / head_dim
        parameters["partial_rotary_factor"] = share if int(share * head_dim) == size else math.nextafter(share, 1)
    keys.skip("rope.dimension_sections", "rope.scaling.finetuned")  # text has the same position in every section
    stated, stored = _scaling(t), _factors(t, size // 2)
    if stated and stored:
        raise keys.unsupported("rope.scaling.type")
    keys.skip("rope.scaling.original_context_length")
    keys.only("rope.scaling.attn_factor", 1, (stated | stored).get("attention_factor"))
    return parameters | stated | stored


def ropes_by_layer_type(t: Translation, *, local_theta: float | None = None, head_dim: int | None = None) -> None:
    """Only layers that see everything are scaled."""
    full = rope(t, head_dim=head_dim)
    local = {"rope_type": "default", "rope_theta": _theta(t, "rope.freq_base_swa", local_theta or full["rope_theta"])}
    t.set(rope_parameters={FULL: full, SLIDING: local})


def _theta(t: Translation, key: str, default: float = 10000) -> float:
    if (theta := t.keys.number(key, default)) <= 1:
        raise t.keys.invalid(key, "above 1")
    return float(theta)


def _scaling(t: Translation) -> dict[str, Any]:
    keys = t.keys
    kind = keys.text("rope.scaling.type", "linear")
    factor = float(keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1)) or 1)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.unsupported("rope.scaling.type")
    if factor < 1:
        raise keys.invalid("rope.scaling.factor", "at least 1")
    length = t.settings["max_position_embeddings"]
    if kind == "linear" and factor != 1:
        return {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return {}
    keys.only("rope.scaling.yarn_ext_factor", 1, -1)
    usual = 1 + math.log(factor) / 10
    if not math.isclose(scale := keys.number("rope.scaling.yarn_attn_factor", usual), usual, rel_tol=1e-4):
        # The converter writes it from either of two settings, and transformers ignores the commoner one too.
        logger.warning("'%s' has a yarn_attn_factor of %g, which as in llama.cpp is not applied", t.source, scale)
    stated = {
        "original_max_position_embeddings": keys.size("rope.scaling.original_context_length", length),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", None),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", None),
        "truncate": keys.flag("rope.scaling.yarn_truncate", None),
    }
    return {"rope_type": kind, "factor": factor} | {name: value for name, value in stated.items() if value is not None}


def _factors(t: Translation, pairs: int) -> dict[str, Any]:
    def read(name: str) -> list[float]:
        view = t.take(f"{name}.weight", dimensions=1)
        if view.shape != (pairs,) or not (factors := view.dense()).gt(0).all():
            raise misshapen(t.source, view.info)
        return factors.tolist()

    length = t.settings["max_position_embeddings"]
    if "rope_factors_long.weight" in t.pending:
        short, long = read("rope_factors_short"), read("rope_factors_long")
        switch, scale = (
            t.keys.size("rope.scaling.original_context_length"),
            t.keys.number("rope.scaling.attn_factor", 1),
        )
    elif "rope_freqs.weight" in t.pending:
        short = long = read("rope_freqs")
        turned = short.count(1)
        if all(factor > _UNTURNED for factor in short[turned:]):
            share = turned / pairs if int(turned / pairs * pairs) == turned else math.nextafter(turned / pairs, 1)
            return {"rope_type": "proportional", "partial_rotary_factor": share} if turned < pairs else {}
        # Llama 3's settings are gone, and longrope is how transformers takes a factor for each frequency.
        switch, scale = length, 1
    else:
        return {}
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": switch,
        "factor": max(1.0, length / switch),
        "attention_factor": float(scale),
    }
