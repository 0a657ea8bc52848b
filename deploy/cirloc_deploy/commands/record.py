"""`cirloc record`"""

from pathlib import Path

import click

from cirloc_deploy.commands.merge import report
from cirloc_shared.address import DEFAULT_SERVER, Address
from cirloc_shared.capture import MAX_RECORD_MB_PER_S, MAX_RECORD_S
from cirloc_shared.console import ADDRESS, NEW, Command, force_option, security_options
from cirloc_shared.errors import CirlocError

MARKER = "site.json"


@click.command(cls=Command)
@click.argument("server", type=ADDRESS, default=DEFAULT_SERVER)
@click.option("--seconds", type=click.FloatRange(1, MAX_RECORD_S), required=True)
@click.option("--out", type=NEW, required=True, help="The recording to write.")
@click.option(
    "--mb-per-s",
    type=click.FloatRange(0.01, MAX_RECORD_MB_PER_S),
    default=10.0,
    help="For all agents together. Beyond it, some of the tags are left out.",
)
@click.option("--tag", "tags", multiple=True, help="A tag that is never left out.")
@click.option("--captures", is_flag=True, help="Make --out a folder of captures, for a survey.")
@force_option
@security_options
def command(
    server: Address,
    seconds: float,
    out: Path,
    mb_per_s: float,
    tags: tuple[str, ...],
    captures: bool,
    force: bool,
    tls: Path | None,
    insecure: bool,
) -> None:
    """Record what all receivers hear, through a running SERVER; of several shards, any one.

    Live positions go on. Ctrl-C ends the recording early, and keeps what has come.
    """
    from cirloc_central.client import Client
    from cirloc_shared import schema
    from cirloc_shared.files import atomic, check_output, scratch_folder
    from cirloc_training.survey.fetching import fetch
    from cirloc_training.survey.merge import merge

    client = Client(server, tls=tls, insecure=insecure)
    if captures:
        with atomic(out, force, MARKER) as draft:
            fetched = fetch(client, draft, seconds, mb_per_s, tags)
            (draft / MARKER).write_text(schema.to_json(fetched.site))
        click.echo(f"{out}: the captures of {len(list(out.iterdir())) - 1} receivers")
    else:
        check_output(out, force)
        out.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(out.parent) as scratch:
            fetched = fetch(client, scratch, seconds, mb_per_s, tags)
            report(out, merge(fetched.site, [scratch], out, force=force, keep=fetched.is_whole))
    if fetched.problem:
        raise CirlocError(f"{fetched.problem}; {out} holds what had come by then")
