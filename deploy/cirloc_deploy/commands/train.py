"""`cirloc train`"""

from pathlib import Path
from typing import Any

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option


@click.command(cls=Command)
@click.argument("recordings", metavar="RECORDING...", type=EXISTING, nargs=-1, required=True)
@click.option("--out", metavar="MODEL", type=NEW, required=True, help="The folder to write.")
@click.option(
    "--arch",
    type=str.lower,
    metavar="NAME",
    help="default, paper, or a centralized network such as smallnet or googlenet.",
)
@click.option("--latents", type=int, help="Values that each receiver sends.  [default: 8]")
@click.option(
    "--holdout",
    metavar="2,6",
    help="Segments that training never sees, or long-slices, short-slices or random.",
)
@click.option("--site", type=EXISTING, help="A site file, in place of the first recording's site.")
@click.option(
    "--steps", type=int, help="Training steps. By default they suit the recordings' size."
)
@click.option("--minutes", type=float, help="Shorten the schedule so that it ends in this time.")
@click.option("--seed", default=0, help="Of the first weights and of the batches.")
@click.option("--from", "start_from", metavar="MODEL", type=EXISTING, help="Fine-tune this model.")
@click.option("--head-only", is_flag=True, help="With --from: leave the edges' encoders untouched.")
@force_option
def command(
    recordings: tuple[Path, ...], out: Path, site: Path | None, force: bool, **options: Any
) -> None:
    """Train a model on recordings of one site: ordinary traffic, labelled surveys, or both.

    After an interruption, the same command goes on where it stopped.
    """
    from cirloc_shared.site import read_site
    from cirloc_training.settings import Settings
    from cirloc_training.train import train

    settings = Settings(site=read_site(site) if site else None, **options)
    card = train(recordings, out, settings, force=force).card
    manifest, errors_m = card.manifest, card.manifest.accuracy_m
    lines = [f"{out}: {manifest.arch}, {card.steps:,} of {card.planned_steps:,} steps"]
    if not card.steps:
        earlier = options["start_from"] or "the shipped model"
        lines = [f"{out}: kept {earlier}, calibrated anew, since these bursts do not improve it"]
    if "validation" in errors_m:
        lines.append(
            f"The survey's own tag has a mean error of {errors_m['validation']:.3f} m on stretches "
            "that were left out. That does not cover other tags, other heights or other places: "
            "tags that people wear may err twice as much."
        )
    if "traffic" in errors_m:
        lines.append(
            f"On traffic that was left out, the mean error seems to be "
            f"{errors_m['traffic']:.2f} m. No true position has checked that."
        )
    if manifest.height_m is not None:
        lines.append(f"z is assumed to be {manifest.height_m:.2f} m.")
    click.echo("\n".join(lines))
