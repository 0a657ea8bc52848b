"""`cirloc erase`"""

from pathlib import Path

import click

from cirloc_shared.address import Address
from cirloc_shared.console import ADDRESS, Command, security_options
from cirloc_shared.errors import CirlocError

OUT_OF_REACH = (
    "Not erased: captures, recordings and models made from them; exports and backups; logs; "
    "other servers; and whatever subscribers and the MQTT broker have already received. "
    "If the tag goes on sending, it is stored again."
)


@click.command(cls=Command)
@click.argument("tag")
@click.argument("servers", metavar="[HOST:PORT]...", type=ADDRESS, nargs=-1)
@security_options
def command(tag: str, servers: tuple[Address, ...], tls: Path | None, insecure: bool) -> None:
    """Erase the past of TAG, a name, id or address, from running servers. It cannot be undone.

    Give every server of the site. A history of some gigabytes takes minutes.
    """
    from cirloc_central.client import Client

    problems, in_site = [], False
    for address in Client(*servers).servers:
        try:
            (erased,) = Client(address, tls=tls, insecure=insecure).erase(tag)
        except CirlocError as error:
            problems.append(str(error))
            continue
        in_site |= erased.in_site
        counts = f"{erased.positions:,} positions and {erased.events:,} events deleted"
        stored = counts if erased.HasField("positions") else "it runs without a history"
        click.echo(f"{address}: tag {erased.tag} is forgotten; {stored}")
    if problems:
        raise CirlocError(f"the tag is not erased everywhere: {'; '.join(problems)}")
    if in_site:
        click.echo("The site file still lists the tag. Take it out, and run `cirloc upgrade`.")
    click.echo(OUT_OF_REACH)
