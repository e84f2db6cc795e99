"""What a compressed-tensors checkpoint says of itself: its groups, and the layers that each is for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import regex
from core_engine.plugin import ConfigError, StoredEmbedding, StoredLinear

from engine_compressed_tensors.scheme import Scheme, parse

FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_SECONDS_TO_MATCH = 1


class Settings:
    def __init__(self, stated: Mapping[str, Any]) -> None:
        self.problems = [
            f"it has a {key}, which is not applied"
            for key, value in stated.items()
            if key.endswith("_config") and value and not _is_sparse_in_place(key, value)
        ]
        self._by_target: dict[str, Scheme] = {}
        self._patterns: dict[str, Any] = {}
        groups = stated.get("config_groups") or {}
        if not isinstance(groups, Mapping):
            self.problems.append("its config_groups is not a mapping from names to groups")
            return
        for name, group in groups.items():
            try:
                self._add(group, stated.get("format"))
            except ValueError as error:
                self.problems.append(f"its group {name!r} has {error}")

    def _add(self, group: Any, overall_format: Any) -> None:
        if not isinstance(group, Mapping) or not isinstance(group.get("weights") or {}, Mapping):
            raise ValueError("no mapping of settings for its weights")
        if not group.get("weights"):  # it rounds only activations
            return
        if (stored_as := group.get("format") or overall_format) not in FORMATS:
            raise ValueError(f"the format {stored_as!r}; {', '.join(FORMATS)} are read")
        scheme, targets = parse(group["weights"]), group.get("targets")
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise ValueError("no list of targets")
        for target in targets:
            self._by_target[target] = scheme
            if target.startswith("re:"):
                try:
                    self._patterns[target] = regex.compile(target.removeprefix("re:"))
                except (regex.error, RecursionError) as error:
                    raise ValueError(f"the target {target!r}, which is no regular expression: {error}") from error

    def schemes(self, layer: StoredLinear) -> list[Scheme]:
        """Those that a layer with quantized tensors may have, the likeliest first.

        As in the library, its name comes before patterns, and those before its class. But targets name modules,
        which a checkpoint or a later transformers may name otherwise, so one that no name matches may have any.
        """
        if named := self._by_target.get(layer.name) or self._by_pattern(layer.name):
            return [named]
        schemes = list(dict.fromkeys(self._by_target.values()))
        if usual := self._by_target.get("Embedding" if isinstance(layer, StoredEmbedding) else "Linear"):
            # A layer that has lost its zero points or its order must not pass for one that never had any.
            lesser = {replace(usual, symmetric=True), replace(usual, scattered=False)}
            return [usual, *(scheme for scheme in schemes if scheme not in lesser)]
        if not schemes:
            raise ConfigError(
                f"{layer.name} is quantized, but config_groups has no settings for weights\n"
                "  fix: restore config.json from the checkpoint's source"
            )
        return schemes

    def _by_pattern(self, name: str) -> Scheme | None:
        for target in sorted(self._patterns):
            try:
                if self._patterns[target].match(name, timeout=_SECONDS_TO_MATCH):
                    return self._by_target[target]
            except TimeoutError:
                raise ConfigError(
                    f"the target {target!r} takes too long to match {name}\n  fix: simplify it in config.json"
                ) from None
        return None


def _is_sparse_in_place(key: str, value: Any) -> bool:
    """The pruned weights are stored as zeros among the others."""
    return key == "sparsity_config" and isinstance(value, Mapping) and value.get("format") == "dense"
