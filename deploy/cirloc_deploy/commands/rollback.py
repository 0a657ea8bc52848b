"""`cirloc rollback`"""

from pathlib import Path

import click

from cirloc_deploy.commands.upgrade import report
from cirloc_shared.address import Address
from cirloc_shared.console import ADDRESS, Command, security_options


@click.command(cls=Command)
@click.argument("servers", metavar="[HOST:PORT]...", type=ADDRESS, nargs=-1)
@security_options
def command(servers: tuple[Address, ...], tls: Path | None, insecure: bool) -> None:
    """Take running servers and their agents back to the bundle before the last change."""
    from cirloc_central.client import Client

    client = Client(*servers, tls=tls, insecure=insecure)
    report(client.servers, client.rollback())
