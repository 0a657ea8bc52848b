"""An agent as a process: its socket, capture, metrics and signals."""

import gc
import logging
import signal
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from cirloc_edge.agent import Agent
from cirloc_edge.listener_source import ListenerSource
from cirloc_edge.sources import UdpSource, default_address
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.capture import CaptureWriter
from cirloc_shared.channels import Security
from cirloc_shared.errors import CirlocError
from cirloc_shared.listener_port import parse_source
from cirloc_shared.metrics import MetricsServer
from cirloc_shared.site import Site

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Options:
    """As `edge-agent --help` describes them."""

    receiver: str
    listen: Address | None
    source: str | None
    central: tuple[Address, ...]
    fpga: str | None
    capture: Path | None
    capture_max_gb: float
    metrics: Address | None
    backlog_s: float
    tls: Path | None
    insecure: bool


def serve(path: Path, options: Options) -> None:
    """Run until SIGTERM or SIGINT."""
    bundle, name = Bundle.read(path, options.receiver), options.receiver
    security = Security(options.tls, options.insecure)
    agent = Agent(bundle, name, options.central, security, options.backlog_s)
    with ExitStack() as stack:
        source = stack.enter_context(closing(_source(bundle.manifest.site, options)))
        if options.metrics:
            stack.enter_context(closing(MetricsServer(options.metrics, agent.status)))
        if options.capture:
            writer = CaptureWriter(options.capture, name, options.capture_max_gb)
            source.capture = stack.enter_context(closing(writer))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: agent.stop())
        gc.freeze()  # a full collection over all that was imported would hold a batch up
        log.info("receiver %s is listening on %s", name, source.address)
        agent.run(source)
    status = agent.status()
    log.info("stopped: %s; malformed datagrams: %s", status.books, status.bad_datagrams or 0)


def _source(site: Site, options: Options) -> UdpSource | ListenerSource:
    if options.source and options.listen:
        raise CirlocError("give either --source or --listen")
    receiver = site.receivers[site.index(options.receiver)]
    fpga, source = options.fpga or receiver.fpga, options.source or receiver.source
    if source and not options.listen:
        return ListenerSource(parse_source(source), site.radio, fpga)
    return UdpSource(options.listen or default_address(site, receiver.name), site.radio.taps, fpga)
