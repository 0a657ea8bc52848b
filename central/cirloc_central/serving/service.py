"""A server as a process: its port, state, outputs and signals."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from cirloc_central.engine import Engine
from cirloc_central.joining.memory import Recalled
from cirloc_central.outputs import Output
from cirloc_central.serving import upgrades
from cirloc_central.serving.access import Access
from cirloc_central.serving.server import Server
from cirloc_central.serving.state import State, default_folder
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.channels import Security, open_server
from cirloc_shared.errors import CirlocError
from cirloc_shared.listener_port import MOST_DELAY_MS
from cirloc_shared.metrics import MetricsServer
from cirloc_shared.site import Site

log = logging.getLogger(__name__)

DEADLINE_MS = 20.0
RECALL_S = 120.0
"""So much of the history is read at start, so that no burst of it is fused again."""


@dataclass(frozen=True, slots=True)
class Options:
    """As `central-server --help` describes them."""

    listen: Address
    deadline_ms: float | None
    state: Path | None
    history: Path | None
    history_max_gb: float
    map: Address | None
    map_password_file: Path | None
    mqtt: str | None
    mqtt_rate_hz: float
    mqtt_password_file: Path | None
    mqtt_ca_file: Path | None
    metrics: Address | None
    tls: Path | None
    insecure: bool


async def serve(path: Path, options: Options) -> None:
    """Run until SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)
    given, security = Bundle.read(path), Security(options.tls, options.insecure)
    grpc_server, address = open_server(options.listen, security)
    state = State(options.state or default_folder(address.port), given)
    bundle = state.resume()
    if bundle is not given:
        log.info("%s has been upgraded to bundle %s, which stays in use", path, bundle.id)
    with ExitStack() as stack:
        history = None
        if options.history:
            from cirloc_central.outputs.history import History

            history = History(options.history, round(options.history_max_gb * 1e9))
            stack.callback(history.close)
        engine = _engine(state, bundle, options, history.recent(RECALL_S) if history else None)
        server = Server(engine, Access(security), state, history)
        for output in _other_outputs(options, server, engine):
            stack.callback(output.close)
            server.outputs.append(output)
        if options.metrics:
            stack.callback(MetricsServer(options.metrics, lambda: server.status).close)
        gc.freeze()  # a full collection over all that was imported would stall the fusion
        gc.set_threshold(50_000)  # and each message makes many objects, which last for one round
        log.info("bundle %s is listening on %s", bundle.id, address)
        await server.run(grpc_server, stop)


def _engine(state: State, bundle: Bundle, options: Options, recalled: Recalled | None) -> Engine:
    pipeline, now_ns = upgrades.load(bundle, state), time.monotonic_ns()
    recalled = recalled.shifted(now_ns - time.time_ns()) if recalled else None
    deadline_ms = options.deadline_ms or _usual_deadline_ms(bundle.manifest.site)
    engine = Engine(pipeline, round(deadline_ms * 1e6), now_ns, recalled)
    if (replaced := state.replaced()) and replaced.encoder_id != bundle.encoder_id:
        with suppress(CirlocError):  # it may have been replaced for failing its checks
            engine.keep_for_backlogs(upgrades.load(replaced, state), now_ns)
    return engine


def _usual_deadline_ms(site: Site) -> float:
    """Boards on free clocks are mostly read through serial ports, where frames queue."""
    slow = site.radio.clocks == "free" or any(receiver.source for receiver in site.receivers)
    return MOST_DELAY_MS if slow else DEADLINE_MS


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback whenever a peer goes away in the middle of a write."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _other_outputs(options: Options, server: Server, engine: Engine) -> Iterator[Output]:
    """Their libraries are slow to import, so each waits until it is asked for."""
    manifest, book = engine.current.manifest, engine.address_book
    if options.map:
        from cirloc_central.outputs.api import Api
        from cirloc_central.outputs.map import LiveMap

        guards = (options.tls, options.map_password_file, options.insecure)
        api = Api(lambda: engine.current.manifest.site, book, server.zones, options.history)
        parts = (book, api, server.zones.counts)
        live_map = LiveMap(
            options.map, lambda: engine.current.manifest, lambda: server.status, *guards, *parts
        )
        log.info("the map is at %s", live_map.url)
        yield live_map
    if options.mqtt:
        from cirloc_central.outputs.mqtt import Mqtt

        files = (options.mqtt_password_file, options.mqtt_ca_file)
        mqtt = Mqtt(options.mqtt, options.mqtt_rate_hz, *files, options.insecure, book)
        mqtt.follow(server.events.feed, manifest, options.history)
        yield mqtt
