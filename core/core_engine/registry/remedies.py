"""Commands that put a problem right, ready to paste into a shell."""

import shlex
from contextlib import suppress

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from core_engine.contracts.hooks import Kind
from core_engine.contracts.libraries import Library
from core_engine.registry.report import DISABLE_VARIABLE, Origin

# Only for advice: the core knows nothing else of these.
SEPARATE_PLUGINS: dict[tuple[Kind, str], str] = {
    ("attention", "flashinfer"): "engine-flashinfer",
    ("attention", "flash_attn"): "engine-flash-attn",
    ("quantization", "awq"): "engine-awq",
    ("quantization", "gptq"): "engine-gptq",
    ("quantization", "bitsandbytes"): "engine-bitsandbytes",
    ("executor", "ray"): "engine-ray",
}


def switch_off(origin: Origin, name: str | None = None) -> str:
    """Adds to the names that are switched off already. An entry point of the core's is named, never the whole core."""
    name = name or (origin.name if origin.built_in else origin.distribution)
    return f"export {DISABLE_VARIABLE}=${DISABLE_VARIABLE},{shlex.quote(name)}"


def update_or_switch_off(origin: Origin, name: str | None = None) -> str:
    return f"{switch_off(origin, name)}  # until {origin.distribution} is updated or corrected"


def install_library(library: Library, *, instead_of: str | None = None, options: str = "") -> str:
    """`instead_of` is a release that does not fit, and that pip would keep if the range allowed it."""
    wanted = SpecifierSet(library.versions)
    for broken in library.broken:
        wanted &= _avoiding(SpecifierSet(broken.versions), wanted)
    with suppress(InvalidVersion):
        if instead_of is not None and wanted.contains(Version(instead_of), prereleases=True):
            wanted &= f"!={Version(instead_of).public}"
    words = ["pip install", options, library.pip_options, shlex.quote(f"{library.distribution}{wanted}")]
    return " ".join(word for word in words if word)


def _avoiding(broken: SpecifierSet, supported: SpecifierSet) -> str:
    """One specifier that keeps pip out of a broken range: past its end if that is supported, or else before it."""
    bounds = {specifier.operator: specifier.version for specifier in broken}
    if "==" in bounds:
        return f"!={bounds['==']}"
    for operator, opposite in (("<", ">="), ("<=", ">")):
        if operator in bounds and supported.contains(bounds[operator], prereleases=True):
            return opposite + bounds[operator]
    for operator, opposite in ((">=", "<"), ("~=", "<"), (">", "<=")):
        if operator in bounds:
            return opposite + bounds[operator]
    return ""
