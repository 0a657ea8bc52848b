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
    help="Your bundle, and a recording from its site. By default a simulated site of 12 "
    "receivers, for which the default model is trained briefly.",
)
@click.option("--rate", type=click.FloatRange(100, 90_000), default=50_000, help="Bursts a second.")
@click.option("--tags", type=click.IntRange(1, 65_536), default=144)
@click.option("--seconds", type=click.FloatRange(1, 600), default=60, help="Of the server's run.")
@json_option
def command(
    using: tuple[Path, Path] | None, rate: float, tags: int, seconds: float, as_json: bool
) -> None:
    """Measure what a real agent and a real server cost on this machine. Keep it idle meanwhile."""
    from cirloc_deploy.rehearsal.bench.run import bench, subject

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that it tidies up
    with subject(using) as parts:
        figures = bench(*parts, rate, tags, seconds)
    lines = (f"{key:28} {value:12,.1f}" for key, value in figures.items())
    click.echo(json.dumps(figures) if as_json else "\n".join(lines))
