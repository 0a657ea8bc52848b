"""`cirloc history`"""

from pathlib import Path

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option
from cirloc_shared.errors import CirlocError


@click.command(cls=Command)
@click.argument("site", type=EXISTING)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=NEW, required=True, help="The .csv or .parquet file to write.")
@click.option(
    "--tag", "tags", multiple=True, metavar="ID|NAME|ADDRESS", help="Only this tag; repeatable."
)
@click.option("--from", "start", metavar="TIME", help="Such as 2027-01-15T08:00+01:00.")
@click.option("--to", "end", metavar="TIME", help="Up to, but without, this time.")
@click.option("--events", is_flag=True, help="The events, in place of the positions.")
@click.option("--zone", "zones", multiple=True, help="Only this zone's events; repeatable.")
@click.option("--all-columns", is_flag=True, help="The history's own columns, not just the track.")
@force_option
def command(
    site: Path,
    folder: Path,
    out: Path,
    tags: tuple[str, ...],
    start: str | None,
    end: str | None,
    events: bool,
    zones: tuple[str, ...],
    all_columns: bool,
    force: bool,
) -> None:
    """Export tracks or events from the history in FOLDER, also while its server runs.

    SITE is a site file or a bundle, which gives the tags' names.
    """
    from cirloc_central.history.export import What, export
    from cirloc_central.history.selection import END_NS, Selection, parse_time
    from cirloc_shared.bundle import Bundle

    if zones and not events:
        raise CirlocError("--zone selects events; give --events too")
    known = Bundle.read(site).manifest.site
    span_ns = 0 if start is None else parse_time(start), END_NS if end is None else parse_time(end)
    selection = Selection(*span_ns, tuple(map(known.tag_id, tags)), zones)
    what: What = "events" if events else "all columns" if all_columns else "tracks"
    count = export(folder, known, what, selection, out, force)
    click.echo(f"{out}: {count:,} {'events' if events else 'positions'}")
    for zone in set(zones) - {each.name for each in known.zones}:
        click.echo(f"note: the site has no zone {zone!r} now", err=True)
