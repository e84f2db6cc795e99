"""Joins config.json's two spellings of rope. transformers lets `rope_scaling` replace `rope_parameters`, theta too."""

from typing import Any

KEPT_BY_ANY_SCALING = ("rope_theta", "partial_rotary_factor")


def with_settled_rope(stored: dict[str, Any]) -> dict[str, Any]:
    """The configuration with its `rope_scaling` laid over its `rope_parameters`."""
    stored = dict(stored)
    if isinstance(text := stored.get("text_config"), dict):
        if not text.get("rope_scaling") and (outer := stored.pop("rope_scaling", None)):
            text = text | {"rope_scaling": outer}
        stored["text_config"] = with_settled_rope(text)
    scaling, parameters = stored.get("rope_scaling"), stored.get("rope_parameters")
    if not scaling:
        return stored
    if not isinstance(scaling, dict) or not isinstance(parameters or {}, dict):
        raise ValueError("rope_scaling and rope_parameters must be JSON objects")
    if not parameters:
        # Where rope differs by layer, transformers overlooks the old key `type`. A checkpoint's code may need it alone.
        return stored if "auto_map" in stored else stored | {"rope_scaling": _scaled({}, scaling)}
    if not by_layer_type(parameters):
        if by_layer_type(scaling):
            raise ValueError("rope_scaling is by layer type and rope_parameters is not; keep only rope_parameters")
        return stored | dict.fromkeys(("rope_parameters", "rope_scaling"), _scaled(parameters, scaling))
    del stored["rope_scaling"]
    for layer_type, its_scaling in (scaling if by_layer_type(scaling) else {"full_attention": scaling}).items():
        if not parameters.get(layer_type):
            raise ValueError(f"rope_parameters has no '{layer_type}' for rope_scaling; keep only rope_parameters")
        parameters = parameters | {layer_type: _scaled(parameters[layer_type], its_scaling or {})}
    return stored | {"rope_parameters": parameters}


def by_layer_type(rope: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in rope.values())


def _scaled(parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    before, after = (rope.get("rope_type") or rope.get("type") for rope in (parameters, scaling))
    if after is None:
        if before in (None, "default") and scaling.get("factor") not in (None, 1):
            raise ValueError('rope_scaling has a factor and no rope_type; name one, such as "linear" or "yarn"')
        return parameters | scaling
    if before not in (None, "default", after):
        parameters = {key: value for key, value in parameters.items() if key in KEPT_BY_ANY_SCALING}
    return parameters | scaling | {"rope_type": after}
