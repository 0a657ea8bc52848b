"""`cirloc locate`"""

from pathlib import Path

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option
from cirloc_shared.errors import CirlocError


@click.command(cls=Command)
@click.argument("bundle", type=EXISTING)
@click.argument("recording", type=EXISTING)
@click.option("--out", type=NEW, required=True, help="The CSV file to write.")
@click.option("--holdout", metavar="2,6", help="Locate only these segments.")
@force_option
def command(bundle: Path, recording: Path, out: Path, holdout: str | None, force: bool) -> None:
    """Locate and track each burst of RECORDING with BUNDLE, as the agents and the server would.

    A burst that cannot be located keeps its row, with empty coordinates and the reason.
    """
    from cirloc_shared.bundle import Bundle
    from cirloc_training.locate import locate

    if out.exists() and out.samefile(recording):
        raise CirlocError(f"--out {out} is the recording itself; choose another name")
    loaded = Bundle.read(bundle)
    reasons = locate(loaded, recording, out, holdout, force)
    parts = [f"{out}: {reasons['']:,} of {reasons.total():,} bursts located"]
    parts += [f"{count:,} refused ({reason})" for reason, count in reasons.items() if reason]
    if loaded.manifest.height_m is not None:
        parts.append(f"z is assumed to be {loaded.manifest.height_m:.2f} m")
    click.echo("; ".join(parts))
