"""An agent as a process: its socket, capture, metrics and signals."""

import gc
import logging
import signal
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from cirloc_edge.agent import Agent
from cirloc_edge.sources import UdpSource, default_address
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.capture import CaptureWriter
from cirloc_shared.channels import Security
from cirloc_shared.metrics import MetricsServer

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Options:
    """As `edge-agent --help` describes them."""

    receiver: str
    listen: Address | None
    central: tuple[Address, ...]
    fpga: str | None
    capture: Path | None
    metrics: Address | None
    backlog_s: float
    tls: Path | None
    insecure: bool


def serve(path: Path, options: Options) -> None:
    """Run until SIGTERM or SIGINT."""
    bundle, name = Bundle.read(path, options.receiver), options.receiver
    site = bundle.manifest.site
    security = Security(options.tls, options.insecure)
    agent = Agent(bundle, name, options.central, security, options.backlog_s)
    listen = options.listen or default_address(site, name)
    fpga = options.fpga or site.receivers[site.index(name)].fpga
    with ExitStack() as stack:
        source = stack.enter_context(closing(UdpSource(listen, site.radio.taps, fpga)))
        if options.metrics:
            stack.enter_context(closing(MetricsServer(options.metrics, agent.status)))
        if options.capture:
            source.capture = stack.enter_context(closing(CaptureWriter(options.capture, name)))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: agent.stop())
        gc.freeze()  # a full collection over all that was imported would hold a batch up
        log.info("receiver %s is listening on %s", name, source.address)
        agent.run(source)
    status = agent.status()
    log.info("stopped: %s; malformed datagrams: %s", status.books, status.bad_datagrams or 0)
