"""The map's web server: its address, who may read it, and its routes."""

import asyncio
import base64
import hmac
import socket
import ssl
import threading
from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from cirloc_central.address_book import AddressBook
from cirloc_central.outputs.api import Api
from cirloc_central.outputs.map_stream import STUCK_S, MapStream
from cirloc_central.outputs.password import read_password
from cirloc_shared.address import Address
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Positions
from cirloc_shared.errors import CirlocError
from cirloc_shared.events import Events
from cirloc_shared.status import ServerStatus

STATIC = Path(__file__).parent.parent / "static"
MAX_CONNECTIONS = 256
MIN_PASSWORD = 12
PERIOD_S = 0.1
SEND_BUFFER_BYTES = 128 << 10
"""On a slow link, the usual megabytes would show tags many seconds late."""

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# The page shows a plan as an image, which runs no script. This is for one that is opened by itself.
_PLAN_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src data:; style-src 'unsafe-inline'; "
    "script-src 'none'; frame-ancestors 'none'"
}


class LiveMap:
    """Serves the map at `address` from its own thread, which calls the functions given here.

    `tls` is a folder with cert.pem and key.pem. Off loopback it and `password_file` are needed,
    unless `insecure`. `occupants` counts the tags in each zone.
    """

    name = "map"
    unsent = 0  # it shows only the newest positions, so it has none to give up

    def __init__(
        self,
        address: Address,
        manifest: Callable[[], Manifest],
        status: Callable[[], ServerStatus],
        tls: Path | None = None,
        password_file: Path | None = None,
        insecure: bool = False,
        book: AddressBook | None = None,
        api: Api | None = None,
        occupants: Callable[[], dict[str, int]] = dict,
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
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        except OSError as error:
            raise CirlocError(f"cannot serve the map at {address}: {error}") from error
        self.address = Address(address.host, listener.getsockname()[1])
        self.url = f"{'https' if tls else 'http'}://{self.address}/"
        book = book or AddressBook(manifest().site)
        self._stream = MapStream(manifest, status, book, occupants)
        self._api, self._stop = api, threading.Event()
        serving = self._serve(listener, context)
        self._thread = threading.Thread(target=asyncio.run, args=[serving], name="map", daemon=True)
        self._thread.start()

    def publish(self, positions: Positions, manifest: Manifest) -> None:
        self._stream.publish(positions)

    def publish_events(self, events: Events, manifest: Manifest) -> None:
        self._stream.publish_events(events)

    def forget(self, tag: int) -> None:
        self._stream.forget(tag)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(5)

    async def _serve(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        async def page(request: web.Request) -> web.FileResponse:
            return web.FileResponse(STATIC / "index.html")

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            for name, value in _HEADERS.items():
                response.headers.setdefault(name, value)

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            self._admit(request)
            return await handler(request)

        app = web.Application(middlewares=[guard])
        app.on_response_prepare.append(add_headers)
        app.add_routes([web.get("/", page), web.static("/static", STATIC)])
        app.add_routes([web.get("/events", self._stream.serve, allow_head=False)])
        app.add_routes([web.get(r"/plans/{floor:[0-9]{1,3}}/{name}", self._plan)])
        if self._api:
            self._api.mount(app, lambda: self._stream.latest)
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

    async def _plan(self, request: web.Request) -> web.Response:
        manifest, index = self._stream.manifest(), int(request.match_info["floor"])
        floor = manifest.site.floors[index] if index < len(manifest.site.floors) else None
        if not (floor and floor.plan and (plan := manifest.plan(floor))):
            raise web.HTTPNotFound(text="The site has no such floor plan.\n")
        kind = "image/svg+xml" if floor.plan.lower().endswith(".svg") else "image/png"
        return web.Response(body=plan, content_type=kind, headers=_PLAN_HEADERS)

    async def _broadcast(self, runner: web.AppRunner) -> None:
        while not self._stop.is_set():
            await asyncio.sleep(PERIOD_S)
            # Idle connections must not use up the files that the agents' streams need.
            for excess in runner.server.connections[MAX_CONNECTIONS:] if runner.server else ():
                excess.force_close()
            self._stream.step()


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
