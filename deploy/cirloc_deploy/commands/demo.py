"""`cirloc demo`"""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import click

from cirloc_shared.console import EXISTING, Command, json_option


@click.command(cls=Command)
@click.argument("recording", type=EXISTING, required=False)
@click.option(
    "--holdout", metavar="2,6", help="RECORDING's segments to replay.  [default: long-slices]"
)
@click.option("--bundle", type=EXISTING, help="Run this bundle instead of making one.")
@click.option(
    "--seconds",
    type=click.FloatRange(0.1, 3600),
    help="Replay for so long, over and over if need be; by default once.",
)
@json_option
def command(
    recording: Path | None,
    holdout: str | None,
    bundle: Path | None,
    seconds: float | None,
    as_json: bool,
) -> None:
    """Run the whole chain on this machine, on a simulated plant or on a labelled RECORDING.

    For the plant it makes a bundle with no survey; on RECORDING it trains briefly. It then starts
    the server and an agent for each receiver, replays bursts that the bundle has not seen over
    UDP, and prints the error of the positions that arrive.
    """
    from cirloc_deploy.rehearsal.demo import demo

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that it tidies up
    result = demo(recording, holdout, bundle, seconds, sys.stdout.isatty() and not as_json)
    if as_json:
        click.echo(json.dumps(asdict(result)))
        return
    kind = "simulated" if result.simulated else "recorded"
    click.echo(f"{result.positions:,} positions from {result.bursts_sent:,} {kind} bursts")
    if result.positions:
        click.echo(
            f"error: mean {result.mae_m:.3f} m, median {result.cep_m:.3f} m, "
            f"95% within {result.ce95_m:.3f} m; median latency {result.latency_median_ms:.1f} ms"
        )
