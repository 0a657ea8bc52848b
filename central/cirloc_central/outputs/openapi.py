"""The API's description in OpenAPI 3.1. Its routes, parameters and bounds are taken from here."""

from typing import Any

from cirloc_central.history.limits import MAX_QUERY_S, MAX_READ_BYTES, MAX_ROWS, MAX_WAITING
from cirloc_shared.events import KINDS

Json = dict[str, Any]


def _of(kind: str | list[str], description: str, **more: object) -> Json:
    return {"type": kind, "description": description, **more}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _time(description: str) -> Json:
    return _of("string", description, format="date-time")


PARAMETERS = {
    "tag": _of("string", "A tag's name, id or address."),
    "zone": _of("string", "A zone's name."),
    "from": _time("The earliest time, with its zone. By default, the history's beginning."),
    "to": _time("Up to, but without, this time. By default, the history's end."),
    "step_s": _of("number", "Only a tag's last position of each step.", minimum=0.001, maximum=1e7),
    "cell_m": _of("number", "The side of a cell.", minimum=0.05, maximum=1000, default=1.0),
    "z_low": _of("number", "Only from this z up.", minimum=-1e6, maximum=1e6, default=-1e6),
    "z_high": _of("number", "Only below this z.", minimum=-1e6, maximum=1e6, default=1e6),
    "limit": _of("integer", "So many at most.", minimum=1, maximum=10_000, default=1000),
    "after": _of("integer", "Only those with a higher id.", minimum=0, maximum=2**63 - 1),
    "newest": _of("boolean", "Past the limit, give the newest and not the oldest.", default=False),
}

_NAME = _of(["string", "null"], "From the site file.")
_TAG = {"tag": _of("integer", "The tag's id."), "name": _NAME}
_POSITION = {
    "time": _time("Of the burst, in UTC."),
    **_TAG,
    **dict.fromkeys("xyz", _of("number", "Of the track, in metres.")),
    "radius_m": _of(["number", "null"], "Holds the true x and y 95% of the time."),
}
_PLACE = {**_POSITION, "group": _NAME, "address": _of(["string", "null"], "Of IEEE 802.15.4.")}
_EVENT = _object(
    id=_of("string", "A whole number, too large for JavaScript's."),
    time=_time("In UTC."),
    event={"type": "string", "enum": list(KINDS)},
    zone=_of(["string", "null"], "Null for lost and found."),
    **_TAG,
)
_ZONE = _of("string", "The zone's name.")
_MORE = _of("boolean", "Whether the limit has left some out.")
_STORED = _of(["string", "null"], "Null if nothing is stored.", format="date-time")
_OCCUPANT = _object(**_TAG, lost=_of("boolean", "It is no longer heard, and was last seen here."))
_CELL = _object(
    **dict.fromkeys("xy", _of("number", "Of its centre, in metres.")),
    seconds=_of("number", "Of all tags together. A silence of over a minute does not count."),
)

# The name of the handler, a summary, the parameters, and the answer.
OPERATIONS: dict[str, tuple[str, str, str, Json]] = {
    "/api/tags": (
        "tags",
        "The last place of each tag that was heard lately, by id.",
        "after limit",
        _object(tags=_list(_object(**_PLACE)), more=_MORE),
    ),
    "/api/tags/{tag}": (
        "tag",
        "Where a tag is, or was when it was last heard.",
        "tag",
        _object(**_PLACE, zones=_list(_ZONE)),
    ),
    "/api/tags/{tag}/path": (
        "path",
        "A tag's stored positions, by time.",
        "tag from to step_s",
        _object(positions=_list(_object(**_POSITION))),
    ),
    "/api/zones": (
        "zones",
        "How many tags are in each zone.",
        "",
        _object(zones=_list(_object(zone=_ZONE, count={"type": "integer"}))),
    ),
    "/api/zones/{zone}": (
        "zone",
        "Who is in a zone.",
        "zone",
        _object(zone=_ZONE, tags=_list(_OCCUPANT)),
    ),
    "/api/events": (
        "events",
        "Stored events, by id.",
        "from to tag zone after limit newest",
        _object(events=_list(_EVENT), more=_MORE),
    ),
    "/api/positions": (
        "positions",
        "The stored positions of all tags, by time.",
        "from to tag step_s",
        _object(positions=_list(_object(**_POSITION))),
    ),
    "/api/heat": (
        "heat",
        "How long tags stayed in each square of the floor.",
        "from to tag cell_m z_low z_high",
        _object(cell_m={"type": "number"}, cells=_list(_CELL)),
    ),
    "/api/history": (
        "span",
        "The times between which all stored positions lie.",
        "",
        _object(**dict.fromkeys(("from", "to"), _STORED)),
    ),
    "/api/openapi.json": ("description", "This description.", "", {"type": "object"}),
}

_ERRORS = {
    "400": f"A wrong parameter, a damaged file, an answer of over {MAX_ROWS:,} rows, or a time "
    f"that covers over {MAX_READ_BYTES / 1e9:g} GB of the history.",
    "404": "No such tag or zone, or the server keeps no history.",
    "429": f"{MAX_WAITING} questions wait already. They are answered one at a time.",
    "503": f"The answer took over {MAX_QUERY_S:g} s, or failed.",
}


def document() -> Json:
    def response(description: str, schema: Json) -> Json:
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    def parameter(path: str, name: str) -> Json:
        in_path = f"{{{name}}}" in path
        place = {"in": "path" if in_path else "query", "required": in_path}
        return {"name": name, **place, "schema": PARAMETERS[name]}

    error = _object(error=_of("string", "What is wrong."))
    errors = {code: response(text, error) for code, text in _ERRORS.items()}
    errors["401"] = {"description": "The password is missing or wrong."}
    paths = {
        path: {
            "get": {
                "operationId": handler,
                "summary": summary,
                "parameters": [parameter(path, name) for name in names.split()],
                "responses": {"200": response("The answer.", answer), **errors},
            }
        }
        for path, (handler, summary, names, answer) in OPERATIONS.items()
    }
    basic = _of("http", "The map's password, if it has one, with any user name.", scheme="basic")
    return {
        "openapi": "3.1.0",
        "info": {"title": "cirloc", "version": "1"},
        "paths": paths,
        "components": {"securitySchemes": {"password": basic}},
        "security": [{"password": []}],
    }
