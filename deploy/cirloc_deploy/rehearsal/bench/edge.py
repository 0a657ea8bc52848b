"""One agent at full rate: datagrams in, gRPC out."""

import socket
import threading
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.bench.meter import Meter
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_shared.address import Address
from cirloc_shared.datagram import ETHERNET_BYTES
from cirloc_shared.recording import Recording


@dataclass(frozen=True, slots=True)
class EdgeFigures:
    edge_cirs_per_cpu_s: float
    edge_rss_mb: float
    edge_lost: int  # datagrams that the agent missed, and windows that it shed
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
    takes = schedule(recording, np.arange(len(recording)), 1, rate_hz, tags, seconds)
    with closing(Fpgas(local.site, local.targets(), datagram_bytes)) as fpgas:
        meter = Meter(agent)
        fpgas.play(takes)
        cpu_s, rss_mb = meter.cpu_s(), meter.rss_mb()
    health = wait_until(lambda: client.status()[0].receivers[0].agent, 5, "the agent's health")
    lost = health.lost_datagrams + health.books.dropped.get("overload", 0)
    records = max(client.status()[0].books.received, 1)
    return EdgeFigures(records / cpu_s, rss_mb, lost, sum(relay.counts) / records)
