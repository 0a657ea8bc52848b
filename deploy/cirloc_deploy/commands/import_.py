"""`cirloc import`"""

from pathlib import Path

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option

out_option = click.option("--out", type=NEW, required=True, help="The recording to write.")
unit_option = click.option(
    "--position-unit",
    type=click.Choice(["m", "cm", "mm"], case_sensitive=False),
    help="Of the true positions; needed if SOURCE has any.",
)


def _keep_inputs(out: Path, *inputs: Path | None) -> None:
    if out.exists() and any(map(out.samefile, filter(None, inputs))):
        raise click.BadParameter("is one of the inputs", param_hint="--out")


@click.group()
def command() -> None:
    """Convert a file in another format to a recording."""


@command.command(cls=Command)
@click.argument("source", type=EXISTING)
@out_option
@click.option(
    "--sample-rate-hz",
    type=float,
    required=True,
    help="Taps a second: 1e9 in the UWB sets, 122.88e6 in the 5G ones.",
)
@unit_option
@click.option("--height", type=float, help="The tag's z in metres.  [default: 0, without --site]")
@click.option("--site", type=EXISTING, help="A site file with the anchors' coordinates, if known.")
@force_option
def fraunhofer(
    source: Path,
    out: Path,
    sample_rate_hz: float,
    position_unit: str | None,
    height: float | None,
    site: Path | None,
    force: bool,
) -> None:
    """An HDF5 file of Fraunhofer IIS's fingerprinting data sets."""
    from cirloc_shared.site import read_site
    from cirloc_training.importers.fraunhofer import import_fraunhofer

    _keep_inputs(out, source, site)
    known = read_site(site) if site else None
    bursts = import_fraunhofer(source, out, sample_rate_hz, position_unit, height, known, force)
    click.echo(f"{out}: {bursts:,} bursts")


@command.command(cls=Command)
@click.argument("source", type=EXISTING)
@out_option
@click.option("--site", type=EXISTING, required=True, help="The site file: radio and receivers.")
@unit_option
@force_option
def csv(source: Path, out: Path, site: Path, position_unit: str | None, force: bool) -> None:
    """A CSV file with a row for each burst and receiver.

    Its columns are burst, receiver, time_s, the taps i0, q0, i1, q1 and so on, and either
    window_start or a DW1000's rx_stamp, fp_index_raw and first_tap. It may also have tag,
    x, y, z and segment.
    """
    from cirloc_shared.site import read_site
    from cirloc_training.importers.csv_rows import import_csv

    _keep_inputs(out, source, site)
    bursts = import_csv(source, out, read_site(site), position_unit, force)
    click.echo(f"{out}: {bursts:,} bursts")


@command.command(cls=Command)
@click.argument("logs", metavar="[RECEIVER=]LOG...", nargs=-1, required=True)
@out_option
@click.option("--site", type=EXISTING, required=True, help="The site file: radio and receivers.")
@force_option
def listener(logs: tuple[str, ...], out: Path, site: Path, force: bool) -> None:
    """Logs of Decawave's `listener` firmware, made at the same time, one for each receiver.

    Name each log after its receiver, as north.log, or give it as north=ttyACM0.txt.
    """
    from cirloc_shared.site import read_site
    from cirloc_training.importers.listener_logs import import_listener

    named = [_receiver_and_log(word) for word in logs]
    _keep_inputs(out, site, *(path for _, path in named))
    bursts = import_listener(named, out, read_site(site), force)
    click.echo(f"{out}: {bursts:,} bursts")


def _receiver_and_log(word: str) -> tuple[str, Path]:
    if Path(word).exists() or "=" not in word:
        return Path(word).stem, Path(word)
    receiver, _, path = word.partition("=")
    return receiver, Path(path).expanduser()
