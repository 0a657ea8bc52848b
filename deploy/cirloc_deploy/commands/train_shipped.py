"""`cirloc train-shipped`"""

from pathlib import Path

import click

from cirloc_shared.console import NEW, Command, force_option
from cirloc_shared.files import check_output


@click.command("train-shipped", cls=Command)
@click.option("--out", type=NEW, required=True, help="The folder to write.")
@click.option("--sites", type=click.IntRange(1, 10_000), default=1000, help="To simulate.")
@click.option("--steps", type=click.IntRange(1), default=30_000)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0)
@force_option
def command(out: Path, sites: int, steps: int, seed: int, force: bool) -> None:
    """Rebuild the encoder and the head that ship with cirloc, on simulated plants alone."""
    from cirloc_shared.quiet import silenced
    from cirloc_training.links.shipped import WEIGHTS

    check_output(out, force, WEIGHTS)
    with silenced():
        from cirloc_deploy.splitting.shipping import train_shipped

    train_shipped(out, sites, steps, seed, force)
    click.echo(out)
