"""One agent at full rate: datagrams in, gRPC out."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from cirloc_central.client import Client
from cirloc_central.joining.pacer import usual_period_ns
from cirloc_deploy.rehearsal.bench.meter import Meter
from cirloc_deploy.rehearsal.bench.traffic import FIRST_TAG, POOL
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_deploy.rehearsal.replay import Fpgas, Take
from cirloc_edge.pace import health_period_s
from cirloc_shared.address import Address
from cirloc_shared.datagram import ETHERNET_BYTES
from cirloc_shared.errors import CirlocError
from cirloc_shared.measurements import Measurements
from cirloc_shared.recording import Recording
from cirloc_shared.status import AgentStatus

TAKE = 1000
MOST_BEHIND_S = 0.25
"""Windows that the sender itself could not send by then, at the end, count as lost."""


@dataclass(frozen=True, slots=True)
class EdgeFigures:
    edge_cirs_per_cpu_s: float
    edge_rss_mb: float
    edge_lost: int  # windows that the agent missed or shed
    wire_bytes_per_record: float


class Relay:
    """Passes one TCP connection on, and counts the bytes of both directions."""

    def __init__(self, target: Address) -> None:
        self.counts = [0, 0]
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self._listener.getsockname())
        threading.Thread(target=self._accept, args=[target], daemon=True).start()

    def _accept(self, target: Address) -> None:
        with self._listener:
            near = self._listener.accept()[0]
        with near, socket.create_connection(target.resolve()[1]) as far:
            threading.Thread(target=self._pump, args=[far, near, 1], daemon=True).start()
            self._pump(near, far, 0)

    def _pump(self, source: socket.socket, sink: socket.socket, direction: int) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.counts[direction] += len(data)
                sink.sendall(data)


def measure_edge(
    local: LocalSite,
    client: Client,
    recording: Recording,
    rate_hz: float,
    tags: int,
    seconds: float,
    *options: object,
    datagram_bytes: int = ETHERNET_BYTES,
) -> EdgeFigures:
    """Run the first receiver's agent, with `options`, against the server behind `client`."""
    relay, name = Relay(client.servers[0]), local.site.names[0]
    agent = local.start_agent(name, "--central", relay.address, *options)
    with closing(Fpgas(local.site, local.targets(), datagram_bytes)) as fpgas:
        meter = Meter(agent)
        sent = fpgas.play(_heard_by_first(recording, rate_hz, tags, seconds))
        cpu_s, rss_mb = meter.cpu_s(), meter.rss_mb()
        behind_s = max(0.0, time.monotonic() - fpgas.started_s - seconds - MOST_BEHIND_S)

    def health() -> AgentStatus | None:
        """The first report that holds all that the agent got."""
        before = client.status()[0].receivers[0].agent
        time.sleep(2 * health_period_s(usual_period_ns(len(local.site.names))))
        after = client.status()[0].receivers[0].agent
        return after if before and after and before.datagrams == after.datagrams else None

    books = wait_until(health, 60, "the agent's health").books
    lost = sent - books.received + books.dropped.get("overload", 0) + round(behind_s * rate_hz)
    records = max(client.status()[0].books.received, 1)
    return EdgeFigures(records / cpu_s, rss_mb, lost, sum(relay.counts) / records)


def _heard_by_first(
    recording: Recording, rate_hz: float, tags: int, seconds: float
) -> Iterator[Take]:
    """The first receiver's windows, over and over."""
    chunks = recording.chunks(np.arange(min(len(recording), POOL)))
    own = Measurements.concatenate([chunk.only(chunk.receiver == 0) for _, chunk in chunks])
    own = replace(own[own.link_count > 0], receivers=1)
    if not len(own):
        raise CirlocError(f"receiver {recording.site.names[0]} hears no burst of {recording.path}")
    total = round(rate_hz * seconds)
    for first in range(0, total, TAKE):
        number = np.arange(first, min(first + TAKE, total))
        tag = (FIRST_TAG + number % tags).astype(np.uint32)
        yield Take((number + 1) / rate_hz, number, tag, own[number % len(own)])
