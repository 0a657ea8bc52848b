"""An agent's or a server's status as Prometheus metrics, and the thread that serves them."""

import socketserver
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from cirloc_shared import listener
from cirloc_shared.address import Address
from cirloc_shared.columns import REFUSALS
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import AgentStatus, Books, ServerStatus

MAX_SCRAPERS = 8

# Each reason has a series from the start. Prometheus sees no increase in a series' first sample.
AGENT_DROPS = ("no signal", "backlog full", "not stored", "too old", "changeover", "overload")
SERVER_DROPS = (
    *filter(None, REFUSALS),
    *("overload", "reference tag", "duplicate", "already fused", "too old", "wild clock"),
    *("unknown clock", "retired encoder", "left out", "no model"),
)
BAD_DATAGRAMS = (
    *("magic", "version", "sample type", "taps", "length", "address", "not captured", "unplugged"),
    *listener.REASONS,
)

Samples = Iterable[tuple[dict[str, str], float | None]]
Family = tuple[str, str, Samples]  # name, help, samples; a counter's name ends in _total

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def render(status: AgentStatus | ServerStatus) -> str:
    """The text that Prometheus scrapes."""
    if isinstance(status, AgentStatus):
        role, families = "agent", _agent(status)
    else:
        role, families = "server", _server(status)
    lines = []
    for suffix, meaning, samples in families:
        name = f"cirloc_{role}_{suffix}"
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP {name} {meaning}", f"# TYPE {name} {kind}"]
        for labels, value in samples:
            if value is not None:
                pairs = ",".join(f'{key}="{v.translate(_ESCAPES)}"' for key, v in labels.items())
                lines.append(f"{name}{'{' + pairs + '}' if pairs else ''} {float(value)!r}")
    return "\n".join(lines) + "\n"


def _by(label: str, values: dict[str, Any], **common: str) -> Samples:
    return [({**common, label: key}, value) for key, value in values.items()]


def _by_reason(counts: dict[str, int], reasons: Iterable[str], **common: str) -> Samples:
    return _by("reason", dict.fromkeys(reasons, 0) | counts, **common)


def _books(books: Books, done: str, reasons: Iterable[str], **labels: str) -> Iterator[Family]:
    yield "records_received_total", "Records taken in.", [(labels, books.received)]
    yield f"records_{done}_total", f"Records {done}.", [(labels, books.done)]
    yield "records_waiting", f"Records not yet {done} or dropped.", [(labels, books.waiting)]
    yield "records_dropped_total", "Records dropped.", _by_reason(books.dropped, reasons, **labels)


def _antennas(agents: list[AgentStatus], prefix: str = "") -> Iterator[Family]:
    for name, meaning, key in (
        ("datagrams_total", "Datagrams from the FPGA.", "datagrams"),
        ("lost_datagrams_total", "Gaps in the FPGA's sequence numbers.", "lost_datagrams"),
        ("level_db", "Mean peak magnitude of the latest windows, in dB of one count.", "level_db"),
        ("clipped_ratio", "Share of the latest windows that are clipped.", "clipped_share"),
    ):
        yield prefix + name, meaning, [({"receiver": a.receiver}, getattr(a, key)) for a in agents]


def _agent(status: AgentStatus) -> Iterator[Family]:
    own = {"receiver": status.receiver}
    yield from _books(status.books, "acknowledged", AGENT_DROPS, **own)
    yield from _antennas([status])
    bad = _by_reason(status.bad_datagrams, BAD_DATAGRAMS, **own)
    yield "bad_datagrams_total", "Datagrams refused.", bad
    yield "connected", "1 while the stream is up.", _by("server", status.connected, **own)


def _server(status: ServerStatus) -> Iterator[Family]:
    def each(value: Callable[[Any], float | None]) -> Samples:
        return [({"receiver": r.name}, value(r)) for r in status.receivers]

    ids = {"bundle": status.bundle_id, "encoder": status.encoder_id}
    yield "info", "The bundle in use.", [(ids, 1)]
    yield from _books(status.books, "fused", SERVER_DROPS)
    yield "positions_total", "Positions published.", [({}, status.positions)]
    yield "late_positions_total", "Positions fused from backlog.", [({}, status.late_positions)]
    yield "unsent_positions_total", "Positions an output gave up.", _by("output", status.unsent)
    latency_s = status.latency_p99_ms / 1e3
    yield "latency_p99_seconds", "From a burst's first record to its position.", [({}, latency_s)]
    yield "subscribers", "Connected gRPC subscribers.", [({}, status.subscribers)]
    # By kind alone: a subject can be a tag, and tags may be people.
    yield "alarms", "Alarms now raised.", _by("kind", Counter(a.kind for a in status.alarms))
    states = [({"receiver": r.name, "state": r.state}, 1) for r in status.receivers]
    yield "receiver_state", "1 for the state that the receiver is in.", states
    yield "receiver_up", "1 while the receiver's state is ok.", each(lambda r: r.state == "ok")
    yield "receiver_record_rate_hertz", "Records a second.", each(lambda r: r.records_per_s)
    yield "receiver_heard_ratio", "Share of the latest bursts heard.", each(lambda r: r.heard_share)
    yield "receiver_residual_meters", "Worst reference tag residual.", each(lambda r: r.residual_m)
    yield "receiver_drift_seconds", "Drift since the survey.", each(lambda r: r.drift_ns / 1e9)
    if any(r.clock for r in status.receivers):
        rates, beacons = each(lambda r: r.clock.rate_ppm), each(lambda r: r.clock.beacons_per_s)
        errors = each(lambda r: r.clock.sync_error_ns and r.clock.sync_error_ns / 1e9)
        yield "receiver_clock_rate_ppm", "Its clock's rate against the median receiver's.", rates
        yield "receiver_sync_error_seconds", "The standard error of its clock.", errors
        yield "receiver_beacon_rate_hertz", "Beacons heard a second.", beacons
    yield from _antennas([r.agent for r in status.receivers if r.agent], "receiver_")


class MetricsServer(socketserver.ThreadingTCPServer):
    """Serves `/metrics` until it is closed. `status` is called from the server's own threads."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, address: Address, status: Callable[[], AgentStatus | ServerStatus]) -> None:
        self.status = status
        self._free = threading.Semaphore(MAX_SCRAPERS)
        self.address_family, numeric = address.resolve()
        try:
            super().__init__(numeric, _Scrape)
        except OSError as error:
            raise CirlocError(f"cannot serve metrics at {address}: {error}") from error
        self.address = Address(address.host, self.server_address[1])
        threading.Thread(target=self.serve_forever, args=[0.2], name="metrics", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._free.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:
            pass  # the scraper hung up
        finally:
            self._free.release()


class _Scrape(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 5

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(404, "See /metrics")
            return
        body = render(self.server.status()).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for every scrape would drown the log."""
