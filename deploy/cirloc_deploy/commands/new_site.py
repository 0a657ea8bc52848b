"""`cirloc new-site`"""

from importlib.resources import files
from pathlib import Path

import click

from cirloc_shared.console import NEW, Command, force_option
from cirloc_shared.files import atomic


@click.command(cls=Command)
@click.option("--out", type=NEW, default="site.toml", help="The file to write.")
@force_option
def command(out: Path, force: bool) -> None:
    """Write a commented example of a site file, to be edited."""
    with atomic(out, force) as draft:
        draft.write_bytes((files("cirloc_deploy") / "templates" / "site.toml").read_bytes())
    click.echo(out)
