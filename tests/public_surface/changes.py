"""Which differences between two surfaces break a caller, and which a plugin that implements a contract."""

import json
from pathlib import Path

SNAPSHOT = Path(__file__).with_name("snapshot.json")
REGENERATE = "python -m tests.public_surface"
FEATURES = "core_engine.plugin.features."


def committed():
    return json.loads(SNAPSHOT.read_text())


def commit(surface):
    lines = (f"{json.dumps(key)}: {json.dumps(facts)}" for key, facts in surface.items())
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def breaking(old, new):
    messages = []
    for key in sorted(old.keys() | new.keys()):
        owner = _owner(key)
        if owner in old.keys() ^ new.keys():
            continue  # it came or went with its owner
        in_contract = any(old.get(name, {}).get("contract") for name in (key, owner, _owner(owner)))
        if key not in new:
            victims = "callers and implementers" if in_contract else "callers"
            messages.append(f"breaks {victims}: {key} was removed")
        elif key not in old:
            messages += _added(key, new, in_contract)
        else:
            messages += _changed(key, old[key], new[key], in_contract)
    return messages


def _owner(key):
    return key.rpartition("(" if key.endswith(")") else ".")[0]


def _added(key, new, in_contract):
    facts = new[key]
    if facts.get("abstract"):
        yield f"breaks implementers: {key} is a new method that they must write; give it a body"
    elif in_contract and key.endswith(")"):
        features = {new[name].get("value") for name in new if name.startswith(FEATURES)}
        if facts.get("required") or "position" in facts or key.rpartition("(")[2][:-1] not in features:
            yield (
                f"breaks implementers: {key} is a new argument that they do not take; make it keyword-only and "
                "optional, and name a feature after it (contracts/growth.py)"
            )
    elif facts.get("required"):
        yield f"breaks callers: {key} is new and required; give it a default"


def _changed(key, old, new, in_contract):
    if new.get("abstract") and not old.get("abstract"):
        yield f"breaks implementers: {key} lost its body, so they must now write it"
    if new.get("required") and not old.get("required"):
        yield f"breaks {'implementers' if in_contract else 'callers'}: {key} became required"
        return
    for fact in ("position", "default", "value"):
        if fact in old and old[fact] != new.get(fact):
            yield f"breaks callers: the {fact} of {key} changed from {old[fact]} to {new.get(fact)}"
    if old.get("manner") != new.get("manner"):
        victims = "callers and implementers" if in_contract else "callers"
        yield f"breaks {victims}: {key} changed from {old.get('manner', 'a value')} to {new.get('manner', 'a value')}"
    if lost := [base for base in old.get("bases", ()) if base not in new.get("bases", ())]:
        yield f"breaks callers: {key} is no longer caught as {', '.join(lost)}"
    if "choices" in new and (lost := [c for c in old.get("choices", ["any value"]) if c not in new["choices"]]):
        yield f"breaks callers: {key} no longer takes {', '.join(map(str, lost))}"
