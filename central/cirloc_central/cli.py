"""The `central-server` command."""

from pathlib import Path
from typing import Any

import click

from cirloc_shared.address import DEFAULT_SERVER
from cirloc_shared.console import ADDRESS, EXISTING, NEW, Service, security_options


@click.command(cls=Service)
@click.argument("bundle", type=EXISTING, envvar="CIRLOC_BUNDLE")
@click.option("--listen", type=ADDRESS, default=DEFAULT_SERVER, help="For agents and subscribers.")
@click.option(
    "--deadline-ms",
    type=click.FloatRange(1, 2000),
    help="The longest that a burst waits for a receiver.  [default: 20, or 250 if the site has "
    "free clocks or a receiver with a `source`]",
)
@click.option(
    "--state",
    type=NEW,
    help="The folder that keeps upgrades and drift; by default ~/.local/state/cirloc/PORT.",
)
@click.option("--history", type=NEW, help="Keep positions and events in this folder, as Parquet.")
@click.option(
    "--history-max-gb",
    type=click.FloatRange(0.001, 1e6),
    default=10.0,
    help="Beyond this size, the oldest of the history is deleted.",
)
@click.option("--map", type=ADDRESS, help="Serve the live map here.")
@click.option("--map-password-file", type=EXISTING, help="Holds the password for the map.")
@click.option("--mqtt", metavar="URL", help="Publish omlox messages to mqtts://[USER@]HOST[:PORT].")
@click.option("--mqtt-rate-hz", default=1.0, help="Messages a second for each tag, at most.")
@click.option("--mqtt-password-file", type=EXISTING, help="Holds the password for the broker.")
@click.option("--mqtt-ca-file", type=EXISTING, help="The broker's authority, if not a public one.")
@click.option("--metrics", type=ADDRESS, help="Serve Prometheus metrics here.")
@security_options
def main(bundle: Path, **options: Any) -> None:
    """Join the agents' records, fuse them into positions, and publish those.

    In place of BUNDLE, a site file serves for bring-up. Every option can also come from the
    environment: CIRLOC_LISTEN, CIRLOC_DEADLINE_MS and so on.
    """
    import uvloop

    from cirloc_central.serving.service import Options, serve

    uvloop.run(serve(bundle, Options(**options)))
