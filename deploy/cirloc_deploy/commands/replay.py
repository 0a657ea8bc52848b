"""`cirloc replay`"""

from pathlib import Path
from typing import Any

import click

from cirloc_shared.address import Address
from cirloc_shared.console import EXISTING, Command

POSITIVE = click.FloatRange(0, 1e9, min_open=True)


@click.command(cls=Command)
@click.argument("recording", type=EXISTING)
@click.option(
    "--to",
    multiple=True,
    metavar="RECEIVER=HOST:PORT",
    help="Where a receiver's agent listens; those not named stay silent. By default all are "
    "played, each to its agent's default port on loopback.",
)
@click.option("--bundle", type=EXISTING, help="Take names and reference tags from this site.")
@click.option("--holdout", metavar="2,6", help="Play only these segments.")
@click.option("--speed", type=POSITIVE, default=1.0, help="Times the recorded pace.")
@click.option("--rate", "rate_hz", type=click.FloatRange(0.01, 60_000), help="Bursts a second.")
@click.option("--tags", type=click.IntRange(1, 65_536), help="Deal the bursts out to so many tags.")
@click.option("--seconds", type=POSITIVE, help="Play for so long, over and over if need be.")
def command(
    recording: Path, to: tuple[str, ...], bundle: Path | None, holdout: str | None, **pace: Any
) -> None:
    """Play the FPGAs' part: send the windows of RECORDING to the agents, over UDP."""
    from contextlib import closing

    from cirloc_deploy.rehearsal.free_replay import FreeFpgas, free_schedule
    from cirloc_deploy.rehearsal.replay import Fpgas, schedule
    from cirloc_edge.sources import default_address
    from cirloc_shared.bundle import Bundle
    from cirloc_shared.recording import Recording
    from cirloc_training.splits import held_out

    pairs = [text.rpartition("=") for text in to]
    if not all(name for name, _, _ in pairs):
        raise click.BadParameter("give RECEIVER=HOST:PORT", param_hint="--to")
    with Recording(recording, Bundle.read(bundle).manifest.site if bundle else None) as source:
        site = source.site
        # Never the site's own hosts unasked: a replay would put ghosts on a live map.
        targets = {name: Address.parse(where) for name, _, where in pairs} or {
            name: Address("127.0.0.1", default_address(site, name).port) for name in site.names
        }
        free = site.radio.clocks == "free"
        takes = (free_schedule if free else schedule)(source, held_out(source, holdout), **pace)
        with closing((FreeFpgas if free else Fpgas)(site, targets)) as fpgas:
            sent = fpgas.play(takes)
    click.echo(f"sent {sent:,} bursts to {len(targets)} receivers")
