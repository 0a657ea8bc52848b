"""`cirloc solve`."""

import math
from pathlib import Path

import click

from cirloc_central.solvers import METHODS, UNITS_M
from cirloc_shared.console import EXISTING, NEW, Command, force_option

UNIT = click.Choice(list(UNITS_M), case_sensitive=False)


@click.command("solve", cls=Command)
@click.argument("anchors", type=EXISTING)
@click.argument("ranges", type=EXISTING)
@click.option("--out", type=NEW, required=True, help="The CSV file of positions to write.")
@click.option("--method", type=click.Choice(METHODS, case_sensitive=False), default=METHODS[0])
@click.option("--height", type=float, help="The tag's z in metres, if known. Estimated otherwise.")
@click.option("--above", is_flag=True, help="The tag is above the anchors, not below them.")
@click.option("--unit", type=UNIT, help="Of the ranges, if not metres or in the columns' names.")
@click.option("--anchor-unit", type=UNIT, help="The same for the anchors' coordinates.")
@click.option("--scale", type=float, help="For huber and cauchy: the ranges' noise in metres.")
@click.option("--weights", type=EXISTING, help="A network from `cirloc train-solver`.")
@force_option
def command(
    anchors: Path,
    ranges: Path,
    out: Path,
    method: str,
    height: float | None,
    above: bool,
    unit: str | None,
    anchor_unit: str | None,
    scale: float | None,
    weights: Path | None,
    force: bool,
) -> None:
    """Turn pseudo-ranges into positions, with no survey.

    ANCHORS is a CSV file with the columns anchor, x, y and perhaps z. RANGES has a row for each
    epoch and a column for each anchor, empty where it was not heard. Or it has a row for each
    range, with the columns time (or epoch), anchor and range.
    """
    from cirloc_central.solvers.files import Options, solve_files
    from cirloc_central.solvers.solver import Solver

    if height is not None and not math.isfinite(height):
        raise click.BadParameter("must be a finite number", param_hint="--height")
    if out.exists() and any(map(out.samefile, (anchors, ranges))):
        raise click.BadParameter("is one of the inputs", param_hint="--out")
    options = Options(height, above, unit, anchor_unit)
    outcome = solve_files(anchors, ranges, out, Solver(method, scale, weights), options, force)
    for note in outcome.notes:
        click.echo(note, err=True)
    counts = outcome.reasons
    refused = "".join(f"; {reason}: {count:,}" for reason, count in counts.items() if reason)
    click.echo(f"{out}: located {counts['']:,} of {counts.total():,} epochs{refused}")
