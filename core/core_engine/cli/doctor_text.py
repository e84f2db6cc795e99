"""`doctor`'s report as text. Its verdict comes last, where a terminal leaves it in sight."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap
from typing import Any

from core_engine.registry.report import CORE_DISTRIBUTION, DISABLE_VARIABLE, Finding, explain

Json = dict[str, Any]

LIST_WIDTH = 96
MOST_UNVERIFIED = 3


def report_text(result: Json) -> Iterator[str]:
    """Plain lines that are never wrapped, so that a remedy can be pasted."""
    against = result.get("against")
    yield f"core-engine {result['core']['version']}" + (
        " with {distribution} {version}".format(**against) if against else ""
    )
    yield ""
    core = {"kind": "core", "name": "-", "distribution": CORE_DISTRIBUTION, "capabilities": {}, **result["core"]}
    if not against:  # it has twenty libraries
        verdicts = [verdict for library in core["libraries"] for verdict in library["calls"].values()]
        calls = f"{verdicts.count('verified')} of {len(verdicts)} calls verified in {len(core['libraries'])} libraries"
        core |= {"libraries": [], "note": f"{calls}; `core-engine drift core-engine` lists them"}
    plugins = [core | {"unverified": []}, *_families_together(result["plugins"])]
    rows = [(p["kind"] or "?", p["name"], f"{p['distribution']} {p['version']}", p["status"]) for p in plugins]
    heading, *lines = _table([("KIND", "NAME", "DISTRIBUTION", "STATUS"), *rows])
    yield heading
    for line, plugin in zip(lines, plugins, strict=True):
        yield line
        yield from _indented(wrap(", ".join(plugin.get("members", ())), LIST_WIDTH, break_on_hyphens=False))
        yield from _indented(_details(plugin))
        for name, capability in plugin["capabilities"].items():
            yield from _indented([f"{name}: {capability['status']}", *_indented(_details(capability))])
    if result["disabled"]:
        yield f"\nSwitched off by {DISABLE_VARIABLE}: {', '.join(result['disabled'])}"
    if "model" in result:
        yield from _choices(result["model"])
    yield ""
    yield from _verdict(result)


def _verdict(result: Json) -> Iterator[str]:
    """One line, and under it only what needs doing."""
    states = {"the core": result["core"]} | {
        f"{p['kind'] or 'plugin'} {p['name']!r} of {p['distribution']}": p for p in result["plugins"]
    }
    failing = {name: state for name, state in states.items() if state["status"] == "incompatible"}
    unavailable = [p["name"] for p in result["plugins"] if p["status"] == "unavailable"]
    warned = [name for name, state in states.items() if state["warnings"]]
    model = result.get("model", {})
    parts = [f"{_some(list(failing))} {'are' if len(failing) > 1 else 'is'} incompatible"] if failing else []
    if "against" in result and not failing:
        parts.append("{distribution} {version} fits".format(**result["against"]))
    if "error" in model or (model and "the core" not in failing):
        parts.append(f"{model['name']} {'would not start' if 'error' in model else 'would start'}")
    yield f"VERDICT: {'OK' if result['ok'] else 'FAILED'}: {'; '.join(parts) or 'nothing has drifted'}"
    remedies = (problem["remedy"] for state in failing.values() for problem in state["problems"][:1])
    yield from _indented(f"fix: {remedy}" for remedy in dict.fromkeys(filter(None, remedies)))
    if warned:
        yield from _indented([f"see the warnings under {_some(warned)}"])
    if unavailable:
        yield from _indented([f"unavailable on this machine: {', '.join(dict.fromkeys(unavailable))}"])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _families_together(plugins: list[Json]) -> list[Json]:
    """A distribution's architectures share a row, but for those of which there is more to say than `ok`."""
    groups: dict[object, list[Json]] = {}
    for number, plugin in enumerate(plugins):
        plain = plugin["kind"] == "architecture" and not plugin["capabilities"] and not any(_details(plugin))
        groups.setdefault(plugin["distribution"] if plain else number, []).append(plugin)
    return [
        group[0] | {"name": f"({len(group)})", "members": [p["name"] for p in group]} if group[1:] else group[0]
        for group in groups.values()
    ]


def _details(state: Json) -> Iterator[str]:
    for library in state["libraries"]:
        if library["version"] or library["calls"]:
            verified = list(library["calls"].values()).count("verified")
            calls = f", {verified} of {len(library['calls'])} calls verified" if library["calls"] else ""
            yield f"{library['distribution']} {library['version'] or '(no version)'}{calls}"
            yield from (f"    not needed: {p['message']}" for p in library["problems"] if p not in state["problems"])
    yield from explain(Finding("incompatible", **problem) for problem in state["problems"])
    for warning in state["warnings"]:
        yield from explain([Finding("warning", f"warning: {warning['message']}", warning["remedy"])])
    yield from (f"unverified: {message}" for message in state["unverified"][:MOST_UNVERIFIED])
    if rest := state["unverified"][MOST_UNVERIFIED:]:
        yield f"unverified: {len(rest)} more, which --json lists"
    if state.get("note"):
        yield f"note: {state['note']}"


def _choices(model: Json) -> Iterator[str]:
    if "error" in model:
        yield f"\n{model['name']} would not start: {model['error']}"
        return
    yield "\n{name} ({architecture}, {dtype}, blocks of {block_size}) would run on:\n".format(**model)
    for line, kind in zip(_table(list(model["chosen"].items())), model["chosen"], strict=True):
        yield line
        yield from _indented(
            f"not {r['name']}: {'; '.join(r['reasons'])}" for r in model["rejected"] if r["kind"] == kind
        )
    yield from (f"\n{advice}" for advice in model["advice"])


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {part}" for line in lines for part in line.splitlines()]
