"""`cirloc merge`"""

import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option, json_option
from cirloc_shared.errors import CirlocError

if TYPE_CHECKING:
    from cirloc_training.survey.merge import Merged

POSITIVE = click.FloatRange(0, min_open=True)


def _point(ctx: click.Context, param: click.Parameter, text: str) -> tuple[float, ...]:
    point = tuple(click.FLOAT(word, param, ctx) for word in text.split(","))
    if len(point) != 3:
        raise click.BadParameter("give X,Y,Z in metres, with points as decimal marks")
    return point


@click.command(cls=Command)
@click.argument("site", type=EXISTING)
@click.argument("captures", type=EXISTING, nargs=-1, required=True)
@click.option("--out", type=NEW, required=True, help="The recording to write.")
@click.option("--tag", help="The survey tag: its id, its address, or its name in the site file.")
@click.option("--from", "start", metavar="TIME", help="Such as 2027-01-15T08:00+01:00.")
@click.option("--to", "end", metavar="TIME", help="Take only what arrived before this time.")
@click.option("--track", type=EXISTING, help="A table of its true positions: time_s, x, y, z.")
@click.option("--columns", metavar="T,X,Y[,Z]", help="Their names or numbers; - reverses an axis.")
@click.option(
    "--time-unit", type=click.Choice(["s", "ms", "us", "ns"]), help="[default: the file's, or s]"
)
@click.option("--rate-hz", type=POSITIVE, help="The track's times are frame numbers at this rate.")
@click.option("--scale", type=POSITIVE, help="Metres in its unit.  [default: the file's, or 1]")
@click.option("--rotate-deg", default=0.0, help="Then turn it anticlockwise about z.")
@click.option(
    "--shift",
    "shift_m",
    metavar="X,Y,Z",
    default="0,0,0",
    callback=_point,
    help="Then move it, in metres.",
)
@click.option("--height", "height_m", type=float, help="The tag's z, in place of the track's.")
@click.option("--max-gap-s", type=POSITIVE, help="Interpolate across no longer a gap than this.")
@click.option("--offset-s", type=float, help="About what the track's clock reads, less UTC.")
@click.option("--keep-offset", is_flag=True, help="Take that offset as exact; estimate no lag.")
@click.option(
    "--tolerance-m", type=POSITIVE, default=0.5, help="Refuse a track that is further off."
)
@click.option("--plot", type=NEW, help="The coverage plot.  [default: beside --out, as .svg]")
@json_option
@force_option
def command(
    site: Path,
    captures: tuple[Path, ...],
    out: Path,
    tag: str | None,
    start: str | None,
    end: str | None,
    track: Path | None,
    columns: str | None,
    offset_s: float | None,
    keep_offset: bool,
    tolerance_m: float,
    plot: Path | None,
    as_json: bool,
    force: bool,
    **form: Any,
) -> None:
    """Join the agents' CAPTURES (files or folders) into a recording, labelled from a track.

    SITE is the site file. The offset of the track's clock is found from the arrival times, and a
    track that contradicts them is refused. Without --track, the recording is unlabelled.
    """
    from cirloc_central.history.selection import END_NS, parse_time
    from cirloc_shared.bundle import Bundle
    from cirloc_training.survey.labelling import Labelling
    from cirloc_training.survey.merge import merge
    from cirloc_training.survey.track_file import TrackFormat, read_track

    where = Bundle.read(site).manifest.site
    window = range(parse_time(start) if start else 0, parse_time(end) if end else END_NS)
    if not window:
        raise CirlocError("--from must be before --to")
    labelling = None
    if not math.isfinite(offset_s or 0):
        raise CirlocError("--offset-s must be a finite number")
    if track:
        names = tuple(name.strip() for name in columns.split(",")) if columns else None
        read = read_track(track, TrackFormat(names, **form))
        labelling = Labelling(read, offset_s, keep_offset, tolerance_m)
        plot = plot or out.with_suffix(".svg")
    elif plot:
        raise CirlocError("--plot needs --track")
    inputs = {path.resolve() for path in (site, track, *captures) if path}
    if plot == out or inputs & {path.resolve() for path in (out, plot) if path}:
        raise CirlocError("--out and --plot must differ from each other and from the inputs")
    tag_id = None if tag is None else where.tag_id(tag)
    merged = merge(where, captures, out, tag_id, labelling, plot, force, window)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(merged)))
        return
    report(out, merged)
    if labelling:
        click.echo(
            f"track's clock: UTC {merged.offset_s:+.3f} s ± {merged.offset_doubt_s:.3f} s, "
            f"drift {merged.drift_ppm:.0f} ppm"
        )
        if merged.disagreement_m is not None:
            click.echo(f"arrival times agree with the track to {merged.disagreement_m:.2f} m")
        click.echo(f"left out, with no label: {merged.unlabelled_bursts:,} bursts")
        click.echo(f"{plot}: {merged.area_m2:g} m² in {merged.segments} segments")


def report(out: Path, merged: "Merged") -> None:
    click.echo(
        f"{out}: {merged.bursts:,} bursts, and {merged.reference_bursts:,} of reference tags"
    )
    click.echo("heard: " + ", ".join(f"{n} {share:.0%}" for n, share in merged.heard_share.items()))
