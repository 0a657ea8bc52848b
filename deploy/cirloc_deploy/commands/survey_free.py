"""`cirloc survey-free`"""

from pathlib import Path

import click

from cirloc_central.solvers import METHODS
from cirloc_shared.console import EXISTING, NEW, Command, force_option


@click.command(cls=Command)
@click.argument("recording", type=EXISTING)
@click.option("--out", type=NEW, required=True, help="The bundle to write.")
@click.option("--height", type=float, help="The tags' z in metres, if known. Estimated otherwise.")
@click.option(
    "--method",
    type=click.Choice(METHODS, case_sensitive=False),
    help="A solver on times alone, in place of the shipped model.",
)
@click.option(
    "--from",
    "earlier",
    metavar="BUNDLE",
    type=EXISTING,
    help="Keep this bundle's networks, as for an added receiver.",
)
@click.option(
    "--max-residual-m",
    type=float,
    default=1.0,
    help="With --method: refuse reference tags that disagree more.",
)
@force_option
def command(
    recording: Path,
    out: Path,
    height: float | None,
    method: str | None,
    earlier: Path | None,
    max_residual_m: float,
    force: bool,
) -> None:
    """Make a bundle with no survey and no training.

    RECORDING needs the receivers' coordinates and some seconds of any tags, but no labels.
    """
    z_is = f"z is {'estimated' if height is None else f'assumed to be {height:.2f} m'}"
    if method is None:
        from cirloc_shared.bundle import Bundle
        from cirloc_training.links.first_day import first_day

        kept = Bundle.read(earlier) if earlier else None
        site = first_day(recording, out, height, kept, force).site
        model = f"the model of {earlier}" if earlier else "the shipped model"
        click.echo(f"{out}: {model} on {len(site.names)} receivers; {z_is}")
        return
    if earlier:
        raise click.UsageError("--from keeps a model, and --method uses none; give one of them")
    from cirloc_training.irls.survey_free import survey_free

    manifest = survey_free(recording, out, height, method, max_residual_m, force)
    tags, residual_m = (
        len(manifest.calibration.baseline_m),
        manifest.accuracy_m["reference_residual"],
    )
    check = f"{tags} reference tags agree to {residual_m:.2f} m"
    click.echo(
        f"{out}: {method} on {len(manifest.site.names)} receivers; "
        f"{check if tags > 1 else 'one reference tag, so nothing checks the offsets'}; "
        f"{z_is}"
    )
