"""`cirloc solve`."""

import math
from pathlib import Path

import click

from cirloc_central.solvers import METHODS
from cirloc_shared.console import EXISTING, NEW, Command, force_option


@click.command("solve", cls=Command)
@click.argument("anchors", type=EXISTING)
@click.argument("ranges", type=EXISTING)
@click.option("--out", type=NEW, required=True, help="The CSV file of positions to write.")
@click.option("--method", type=click.Choice(METHODS, case_sensitive=False), default=METHODS[0])
@click.option("--height", type=float, help="The tag's z in metres, if known. Estimated otherwise.")
@click.option("--scale", type=float, help="For huber and cauchy: the ranges' noise in metres.")
@click.option("--weights", type=EXISTING, help="A network from `cirloc train-solver`.")
@force_option
def command(
    anchors: Path,
    ranges: Path,
    out: Path,
    method: str,
    height: float | None,
    scale: float | None,
    weights: Path | None,
    force: bool,
) -> None:
    """Turn pseudo-ranges into positions, with no survey.

    ANCHORS is a CSV file with the columns anchor, x, y and z. RANGES has a row for each epoch: the
    column epoch, then a column of metres for each anchor, empty where it was not heard.
    """
    from cirloc_central.solvers.files import solve_files
    from cirloc_central.solvers.solver import Solver

    if height is not None and not math.isfinite(height):
        raise click.BadParameter("must be a finite number", param_hint="--height")
    if out.exists() and any(map(out.samefile, (anchors, ranges))):
        raise click.BadParameter("is one of the inputs", param_hint="--out")
    counts = solve_files(anchors, ranges, out, Solver(method, scale, weights), height, force)
    refused = "".join(f"; {reason}: {count:,}" for reason, count in counts.items() if reason)
    click.echo(f"{out}: located {counts['']:,} of {counts.total():,} epochs{refused}")
