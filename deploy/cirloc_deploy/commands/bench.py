"""`cirloc bench`"""

import json
import signal
import sys
from pathlib import Path

import click

from cirloc_shared.console import EXISTING, Command, json_option


@click.command(cls=Command)
@click.option(
    "--using",
    type=(EXISTING, EXISTING),
    metavar="BUNDLE RECORDING",
    help="Your bundle, and a recording from its site. By default the site is simulated.",
)
@click.option(
    "--receivers",
    type=click.IntRange(4, 1024),
    help="Of the simulated site. 12, the default, is a hall with a briefly trained model. Any "
    "other number is a plant with the shipped model, in which about 12 hear each burst.",
)
@click.option("--rate", type=click.FloatRange(100, 90_000), default=50_000, help="Bursts a second.")
@click.option("--tags", type=click.IntRange(1, 64_000), default=144)
@click.option("--seconds", type=click.FloatRange(1, 600), default=60, help="Of the server's run.")
@json_option
def command(
    using: tuple[Path, Path] | None,
    receivers: int | None,
    rate: float,
    tags: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure what a real agent and a real server cost on this machine. Keep it idle meanwhile."""
    if using and receivers:
        raise click.UsageError("give either --using or --receivers")
    from cirloc_deploy.rehearsal.bench.run import HALL_RECEIVERS, bench, subject

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that it tidies up
    with subject(using, receivers or HALL_RECEIVERS) as parts:
        figures = bench(*parts, rate, tags, seconds)
    lines = (f"{key:28} {value:14,.3f}" for key, value in figures.items() if value is not None)
    click.echo(json.dumps(figures) if as_json else "\n".join(lines))
