"""What a GPTQ checkpoint says of itself."""

import re
from collections.abc import Mapping
from typing import Any

LAYOUTS = ("gptq", "gptq_v2")
DEFAULTS = {"bits": 4, "group_size": -1, "sym": False, "desc_act": False}


class Settings:
    def __init__(self, stated: Mapping[str, Any]) -> None:
        self._stated = stated

    @property
    def layout(self) -> str:
        if self._stated.get("is_marlin_format"):
            return "marlin"
        return str(self._stated.get("checkpoint_format") or self._stated.get("format") or "gptq").lower()

    @property
    def gptqmodel_major(self) -> int | None:
        """The major version of the gptqmodel that wrote the checkpoint. None if something else did."""
        meta = self._stated.get("meta")
        quantizers = str(meta.get("quantizer")).lower() if isinstance(meta, Mapping) else ""
        found = re.search(r"gptqmodel:(\d{1,4})", quantizers)
        return int(found[1]) if found else None

    def values(self, key: str) -> list[Any]:
        """The general value, then those that `dynamic` gives some modules. A module's tensors tell which it has."""
        dynamic = self._stated.get("dynamic")
        rules = dynamic.values() if isinstance(dynamic, Mapping) else ()
        exceptions = [rule[key] for rule in rules if isinstance(rule, Mapping) and key in rule]
        return [self._stated.get(key, DEFAULTS[key]), *exceptions]

    def problems(self) -> list[str]:
        found = [
            f"GPTQ is read with 2, 3, 4 or 8 bits, not {bits!r}"
            for bits in self.values("bits")
            if not isinstance(bits, int) or bits not in (2, 3, 4, 8)
        ]
        found += [
            f"its group size is {size!r}, and must be positive or -1"
            for size in self.values("group_size")
            if not isinstance(size, int) or not (size > 0 or size == -1)
        ]
        if self.layout not in LAYOUTS:
            found.append(f"its layout is {self.layout!r}, and only {' and '.join(LAYOUTS)} are read")
        if (word := self._stated.get("pack_dtype") or "int32") != "int32":
            found.append(f"its pack_dtype is {word!r}, and only int32 is read")
        if self._stated.get("adapter"):
            found.append("it comes with an adapter, which is not applied")
        if rotation := self._stated.get("rotation"):
            found.append(f"its rotation {rotation!r} needs a transform of the activations, which is not applied")
        return found
