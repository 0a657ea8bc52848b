"""Says in words how one site differs from another."""

import json
from collections.abc import Iterator
from typing import Any

from cirloc_shared import schema
from cirloc_shared.bundle import Manifest
from cirloc_shared.site import listed

MOST_LINES = 20  # for each kind of table
MOST_CHARACTERS = 80  # of a value
_TABLES = {  # what one is called, and the key by which it is known
    "receivers": ("receiver", "name"),
    "reference_tags": ("reference tag", "id"),
    "tags": ("tag", "id"),
    "groups": ("group", "name"),
    "zones": ("zone", "name"),
    "floors": ("floor", "name"),
    "servers": ("server", "address"),
}


def describe(before: Manifest, after: Manifest, kept: list[str]) -> list[str]:
    """A line for each change. `kept` is from `succession.successor`."""
    old, new, lines = schema.to_document(before.site), schema.to_document(after.site), []
    for key, (kind, known_by) in _TABLES.items():
        tables = ({each[known_by]: each for each in site.pop(key, ())} for site in (old, new))
        changes = list(_of_tables(kind, *tables))
        lines += changes[:MOST_LINES]
        if more := len(changes[MOST_LINES:]):
            lines.append(f"and {more} more changes of {key}")
    lines += _of_values(old, new)
    for name, plan in after.plans.items():
        if plan != before.plans.get(name):
            lines.append(f"plan {_shown(name)}: new drawing")
    if kept:
        lines.append(f"kept from the running site, where the bundle is older: {', '.join(kept)}")
    if waiting := listed(after.calibration.pending_receivers):
        lines.append(f"left out until their timing is found from the tags they hear: {waiting}")
    if after.head == "none":
        lines.append("the server has no model, so it gives no positions")
    return lines


def _of_tables(kind: str, old: dict[Any, Any], new: dict[Any, Any]) -> Iterator[str]:
    for key in old | new:
        subject = f"{kind} {_shown(key)}"
        if key not in new:
            yield f"{subject}: removed"
        elif key not in old:
            yield f"{subject}: added"
        elif changes := "; ".join(_of_values(old[key], new[key])):
            yield f"{subject}: {changes}"


def _of_values(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in old | new:
        if old.get(key) != new.get(key):
            yield f"{key} {_shown(old.get(key))} -> {_shown(new.get(key))}"


def _shown(value: object) -> str:
    text = "none" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}..."
