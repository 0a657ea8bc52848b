"""The HTTP API, which the map serves from its thread. `openapi` describes it."""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import web

from cirloc_central.address_book import AddressBook
from cirloc_central.history.limits import MAX_QUERY_S, MAX_WAITING
from cirloc_central.history.selection import END_NS, Selection, parse_time
from cirloc_central.history.worker import Worker
from cirloc_central.outputs import openapi
from cirloc_central.outputs.inbox import Latest
from cirloc_central.outputs.openapi import OPERATIONS, PARAMETERS, Json
from cirloc_central.zones.watcher import ZoneWatcher
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site

REST_FACTOR = 9
"""The server rests so many times as long as an answer took it, and so fuses 90% of the time."""
_FROM_HISTORY = ("path", "positions", "events", "heat", "span")


class _NotFound(CirlocError):
    pass


class _Queue:
    """Questions are answered one at a time, and the rest after each is in proportion to it."""

    def __init__(self) -> None:
        self.waiting = 0
        self._lock, self._rested_s = asyncio.Lock(), 0.0

    async def answer(self, make: Callable[[], Awaitable[bytes]]) -> bytes:
        self.waiting += 1
        try:
            await self._lock.acquire()
        finally:
            self.waiting -= 1
        # A caller that hangs up must not cut the worker off in the middle of an answer.
        task = asyncio.create_task(self._run(make))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return await asyncio.shield(task)

    async def _run(self, make: Callable[[], Awaitable[bytes]]) -> bytes:
        try:
            await asyncio.sleep(self._rested_s - time.monotonic())
            started_s = time.thread_time()
            try:
                return await make()
            finally:
                self._rested_s = time.monotonic() + REST_FACTOR * (time.thread_time() - started_s)
        finally:
            self._lock.release()


class Api:
    """`history` is the history's folder, if there is one."""

    def __init__(
        self, site: Callable[[], Site], book: AddressBook, zones: ZoneWatcher, history: Path | None
    ) -> None:
        self._site, self._book, self._watcher, self._history = site, book, zones, history
        self._latest: Callable[[], Latest] = Latest.empty
        self._worker = Worker()

    def mount(self, app: web.Application, latest: Callable[[], Latest]) -> None:
        """`latest` gives each tag's last place, by rising id."""
        self._latest, present, past = latest, _Queue(), _Queue()
        for path, (handler, _, names, _) in OPERATIONS.items():
            queue = past if handler in _FROM_HISTORY else present
            serve = partial(self._serve, getattr(self, f"_{handler}"), names.split(), queue)
            app.router.add_get(path.replace("}", ":[^/]+}"), serve)  # a name may have braces
        app.on_cleanup.append(lambda _: self._worker.close())

    async def _serve(
        self,
        handler: Callable[[Json], Awaitable[bytes]],
        names: list[str],
        queue: _Queue,
        request: web.Request,
    ) -> web.Response:
        try:
            given = _parameters(request, names)
            if queue.waiting >= MAX_WAITING:
                return _error(429, f"{MAX_WAITING} questions wait already; ask again later")
            body = await queue.answer(partial(handler, given))
        except CirlocError as error:
            return _error(404 if isinstance(error, _NotFound) else 400, str(error))
        except TimeoutError:
            return _error(503, f"the answer took over {MAX_QUERY_S:g} s; ask for a shorter time")
        except (EOFError, OSError) as error:
            return _error(503, f"the process that reads the history has failed: {error}")
        return web.Response(body=body, content_type="application/json")

    async def _tags(self, given: Json) -> bytes:
        latest = self._latest()
        latest = latest[latest.tag.astype(np.int64) > given.get("after", -1)]
        limit = given["limit"]
        return _json({"tags": self._places(latest[:limit]), "more": len(latest) > limit})

    async def _tag(self, given: Json) -> bytes:
        tag, latest = self._tag_id(given["tag"]), self._latest()
        if not (places := self._places(latest[latest.tag == tag])):
            raise _NotFound(f"tag {tag} has had no position lately, or since the server's start")
        return _json(places[0] | {"zones": self._watcher.zones_of(tag)})

    async def _zones(self, given: Json) -> bytes:
        counts = self._watcher.counts().items()
        return _json({"zones": [{"zone": zone, "count": count} for zone, count in counts]})

    async def _zone(self, given: Json) -> bytes:
        zone, names = given["zone"], self._site().tag_names
        try:
            occupants = self._watcher.occupants(zone)
        except KeyError:
            raise _NotFound(f"the site has no zone {zone!r:.80}") from None
        tags = [{"tag": tag, "name": names.get(tag), "lost": lost} for tag, lost in occupants]
        return _json({"zone": zone, "tags": tags})

    async def _positions(self, given: Json) -> bytes:
        names = self._site().tag_names
        return await self._ask("positions", self._selection(given), given.get("step_s"), names)

    _path = _positions

    async def _events(self, given: Json) -> bytes:
        options = given["limit"], given["newest"], self._site().tag_names
        return await self._ask("events", self._selection(given), *options)

    async def _heat(self, given: Json) -> bytes:
        z_m = given["z_low"], given["z_high"]
        return await self._ask("heat", self._selection(given), given["cell_m"], z_m)

    async def _span(self, given: Json) -> bytes:
        return await self._ask("span")

    async def _description(self, given: Json) -> bytes:
        return _json(openapi.document())

    async def _ask(self, function: str, *arguments: object) -> bytes:
        if self._history is None:
            raise _NotFound("the server keeps no history; start it with --history")
        return await self._worker.ask(function, self._history, *arguments)

    def _selection(self, given: Json) -> Selection:
        tags = (self._tag_id(given["tag"]),) if "tag" in given else ()
        zones = (given["zone"],) if "zone" in given else ()
        span_ns = given.get("from", 0), given.get("to", END_NS)
        return Selection(*span_ns, tags, zones, given.get("after", 0))

    def _tag_id(self, text: str) -> int:
        try:
            return self._site().tag_id(text)
        except CirlocError as error:
            raise _NotFound(str(error)) from error

    def _places(self, latest: Latest) -> list[Json]:
        site, addresses = self._site(), self._book.addresses
        names, groups = site.tag_names, site.tag_groups
        times = np.datetime_as_string(latest.utc_ns.astype("M8[ns]"), "us", "UTC")
        metres = np.column_stack([latest.tracked, latest.radius_m]).astype(float).round(3)
        rows = zip(times.tolist(), latest.tag.tolist(), metres.tolist(), strict=True)
        return [
            {"time": when, "tag": tag, "name": names.get(tag), "x": x, "y": y, "z": z}
            | {"radius_m": radius_m if math.isfinite(radius_m) else None}
            | {"group": groups.get(tag), "address": addresses.get(tag)}
            for when, tag, (x, y, z, radius_m) in rows
        ]


def _parameters(request: web.Request, names: list[str]) -> Json:
    """Checked, converted, and with their defaults."""
    given = dict(request.match_info)
    allowed = [name for name in names if name not in given]
    for name, text in request.query.items():
        if name not in allowed:
            raise CirlocError(f"unknown parameter {name!r:.60}; use {', '.join(allowed) or 'none'}")
        if name in given:
            raise CirlocError(f"{name} is given twice")
        try:
            given[name] = _converted(text, PARAMETERS[name])
        except CirlocError as error:
            raise CirlocError(f"{name}: {error}") from error
    return {n: PARAMETERS[n]["default"] for n in names if "default" in PARAMETERS[n]} | given


def _converted(text: str, schema: Json) -> Any:
    if schema["type"] == "string":
        return parse_time(text) if schema.get("format") == "date-time" else text
    if schema["type"] == "boolean":
        if text.lower() not in ("true", "false"):
            raise CirlocError(f"{text!r:.60} is neither true nor false")
        return text.lower() == "true"
    low, high, whole = schema["minimum"], schema["maximum"], schema["type"] == "integer"
    try:
        if low <= (number := int(text) if whole else float(text)) <= high:
            return number
    except ValueError:
        pass
    raise CirlocError(f"{text!r:.60} is not a {'whole ' * whole}number from {low} to {high}")


def _json(document: Json) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _error(status: int, problem: str) -> web.Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return web.json_response({"error": problem}, status=status, headers=headers)
