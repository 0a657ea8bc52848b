"""The live map: static files, and one stream of server-sent events to each browser."""

import asyncio
import base64
import dataclasses
import hmac
import itertools
import json
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from cirloc_central.address_book import AddressBook
from cirloc_central.outputs.inbox import Inbox, Latest
from cirloc_central.outputs.password import read_password
from cirloc_shared.address import Address
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import ServerStatus

log = logging.getLogger(__name__)

STATIC = Path(__file__).parent.parent / "static"
MAX_VIEWERS = 32
MAX_CONNECTIONS = 256
MAX_TAGS = 2000
MAX_WAITING = 100_000
MIN_PASSWORD = 12
PERIOD_S = 0.1
FRAMES_PER_STATUS = 10
FORGET_S = 60.0
STUCK_S = 5.0

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class LiveMap:
    """Serves the map at `address` from its own thread, which is also where `status` is called.

    `tls` is a folder with cert.pem and key.pem. Off loopback it and `password_file` are needed,
    unless `insecure`.
    """

    name = "map"
    unsent = 0  # it shows only the newest positions, so it has none to give up

    def __init__(
        self,
        address: Address,
        manifest: Manifest,
        status: Callable[[], ServerStatus],
        tls: Path | None = None,
        password_file: Path | None = None,
        insecure: bool = False,
        book: AddressBook | None = None,
    ) -> None:
        self._local = address.is_loopback
        if not (self._local or insecure or (tls and password_file)):
            raise CirlocError(
                f"a map at {address} would show tags to the whole network; give --tls and "
                "--map-password-file, or opt out with --insecure"
            )
        self._password = password_file and read_password(password_file)
        if self._password and len(self._password) < MIN_PASSWORD:
            raise CirlocError(f"the password in {password_file} is under {MIN_PASSWORD} characters")
        context = _tls(tls) if tls else None
        try:
            family, numeric = address.resolve()
            listener = socket.create_server(numeric, family=family)
        except OSError as error:
            raise CirlocError(f"cannot serve the map at {address}: {error}") from error
        self.address = Address(address.host, listener.getsockname()[1])
        self.url = f"{'https' if tls else 'http'}://{self.address}/"
        self._manifest, self._status = manifest, status
        self._book = book or AddressBook(manifest.site)
        self._inbox = Inbox(MAX_WAITING)
        self._viewers: set[asyncio.Queue[bytes]] = set()
        self._newcomer = False
        self._stop = threading.Event()
        serving = self._serve(listener, context)
        self._thread = threading.Thread(target=asyncio.run, args=[serving], name="map", daemon=True)
        self._thread.start()

    def publish(self, positions: Positions, manifest: Manifest) -> None:
        self._manifest = manifest
        if self._viewers:
            self._inbox.put(positions)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(5)

    async def _serve(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        async def page(request: web.Request) -> web.FileResponse:
            return web.FileResponse(STATIC / "index.html")

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(_HEADERS)

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            self._admit(request)
            return await handler(request)

        app = web.Application(middlewares=[guard])
        app.on_response_prepare.append(add_headers)
        app.add_routes([web.get("/", page), web.get("/events", self._events, allow_head=False)])
        app.add_routes([web.static("/static", STATIC)])
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.1,
            keepalive_timeout=STUCK_S,
        )
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=context).start()
        try:
            await self._broadcast(runner)
        finally:
            await runner.cleanup()

    def _admit(self, request: web.Request) -> None:
        # Any web page can point a name of its own at 127.0.0.1, and would then be our origin.
        host = request.host if request.host.endswith("]") else request.host.rsplit(":", 1)[0]
        if self._local and not self._password and not Address(host.strip("[]"), 0).is_loopback:
            raise web.HTTPForbidden(text=f"Open the map as {self.url}\n")
        own = (f"http://{request.host}", f"https://{request.host}")
        if request.headers.get("Origin", own[0]) not in own:
            raise web.HTTPForbidden(text="Other sites may not read the map.\n")
        if self._password and not hmac.compare_digest(_offered(request), self._password):
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": 'Basic realm="cirloc"'})

    async def _events(self, request: web.Request) -> web.StreamResponse:
        if len(self._viewers) >= MAX_VIEWERS:
            raise web.HTTPServiceUnavailable(text=f"The map has its {MAX_VIEWERS} viewers.\n")
        frames: asyncio.Queue[bytes] = asyncio.Queue(2)
        self._viewers.add(frames)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            self._newcomer, shown, addresses = True, None, dict[int, str]()
            while True:
                frame = await frames.get()
                if shown is not self._manifest:
                    shown = self._manifest
                    frame = _event("site", _plan(shown)) + frame
                if addresses is not self._book.addresses:
                    addresses = self._book.addresses
                    frame = _event("addresses", {"addresses": addresses}) + frame
                async with asyncio.timeout(STUCK_S):
                    await response.write(frame)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        finally:
            self._viewers.remove(frames)
        return response

    async def _broadcast(self, runner: web.AppRunner) -> None:
        latest = Latest.empty()
        for count in itertools.count():
            await asyncio.sleep(PERIOD_S)
            if self._stop.is_set():
                return
            # Idle connections must not use up the files that the agents' streams need.
            for excess in runner.server.connections[MAX_CONNECTIONS:] if runner.server else ():
                excess.force_close()
            now_s = time.monotonic()
            if parts := self._inbox.take():
                latest = latest.updated(parts, now_s)
            if not self._viewers:
                continue
            latest = latest[latest.seen_s > now_s - FORGET_S]
            whole, self._newcomer = self._newcomer or count % FRAMES_PER_STATUS == 0, False
            shown = latest[:MAX_TAGS]
            frame = _tags(shown if whole else shown[shown.seen_s == now_s], now_s)
            if whole:
                try:
                    status = dataclasses.asdict(self._status())
                    frame += _event(
                        "status", {**status, "tags": len(latest), "tags_shown": len(shown)}
                    )
                except Exception:
                    log.exception("the map cannot read the server's status")
            for frames in self._viewers:
                if frames.full():
                    frames.get_nowait()
                frames.put_nowait(frame)


def _offered(request: web.Request) -> bytes:
    """The password of HTTP basic authentication. Any user's name will do."""
    try:
        pair = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic "))
    except ValueError:
        return b""
    return pair.partition(b":")[2]


def _tls(folder: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    except OSError as error:
        raise CirlocError(f"cannot read cert.pem and key.pem in {folder}: {error}") from error
    return context


def _event(kind: str, content: dict[str, Any]) -> bytes:
    # A browser's JSON has no NaN, and a receiver's figures may well hold one.
    plain = json.loads(json.dumps(content), parse_constant=lambda _: None)
    return f"event: {kind}\ndata: {json.dumps(plain)}\n\n".encode()


def _tags(latest: Latest, now_s: float) -> bytes:
    """Rows of float64 in base64 (id, x, y, z, radius, z radius, age), made with no loop."""
    radii_m = latest.radius_m, latest.z_radius_m
    rows = np.column_stack([latest.tag, latest.tracked, *radii_m, now_s - latest.seen_s])
    return b"event: tags\ndata: " + base64.b64encode(rows.astype("<f8").tobytes()) + b"\n\n"


def _plan(manifest: Manifest) -> dict[str, Any]:
    site = manifest.site
    return {
        "name": site.name,
        "receivers": [{"name": r.name, "position": r.position} for r in site.receivers],
        "references": [dataclasses.asdict(tag) for tag in site.reference_tags],
        "names": site.tag_names,
        "obstacles": site.obstacles,
        "area": manifest.area,
        "height_m": manifest.height_m,
        "locating": manifest.head != "none",
    }
