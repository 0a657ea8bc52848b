"""The `edge-agent` command."""

from pathlib import Path
from typing import Any

import click

from cirloc_shared.address import DEFAULT_SERVER
from cirloc_shared.capture import DEFAULT_MAX_GB
from cirloc_shared.console import ADDRESS, EXISTING, NEW, Service, security_options


@click.command(cls=Service)
@click.argument("bundle", type=EXISTING, envvar="CIRLOC_BUNDLE")
@click.option("--receiver", required=True, metavar="ID", help="This antenna's name in the site.")
@click.option(
    "--listen",
    type=ADDRESS,
    help="Where datagrams arrive. By default the receiver's `listen` in the site, or else "
    "loopback at port 47000 plus its place in the site's list.",
)
@click.option(
    "--source",
    metavar="listener:DEVICE[@BAUD]|listener:HOST:PORT",
    help="In place of datagrams, read a board with Decawave's `listener` firmware, at a serial "
    "port or over UDP. By default the receiver's `source` in the site.",
)
@click.option(
    "--central",
    type=ADDRESS,
    multiple=True,
    default=[DEFAULT_SERVER],
    help="The server; with several shards, once for each, in order.",
)
@click.option("--fpga", metavar="IP", help="The only sender to accept; by default the site's.")
@click.option("--capture", type=NEW, help="Also log the raw datagrams to this folder.")
@click.option(
    "--capture-max-gb",
    type=click.FloatRange(0.001, 1e6),
    default=DEFAULT_MAX_GB,
    help="Beyond this size, the oldest of this receiver's captures are deleted.",
)
@click.option("--metrics", type=ADDRESS, help="Serve Prometheus metrics here.")
@click.option(
    "--backlog-s",
    type=click.FloatRange(2, 50),
    default=30.0,
    help="How much to keep through an outage, in seconds at 50,000 windows a second.",
)
@security_options
def main(bundle: Path, **options: Any) -> None:
    """Encode one receiver's CIR windows and stream them to the central server.

    In place of BUNDLE, a site file serves for bring-up and surveys. Every option can also come
    from the environment: CIRLOC_RECEIVER, CIRLOC_BACKLOG_S and so on.
    """
    from cirloc_edge.service import Options, serve

    serve(bundle, Options(**options))
