"""`cirloc watch`"""

from pathlib import Path

import click

from cirloc_shared.address import Address
from cirloc_shared.console import ADDRESS, Command, security_options


@click.command(cls=Command)
@click.argument("servers", metavar="[HOST:PORT]...", type=ADDRESS, nargs=-1)
@click.option(
    "--tag", "tags", multiple=True, metavar="ID|NAME|ADDRESS", help="Only this tag; repeatable."
)
@click.option("--late", is_flag=True, help="Also what is fused after an outage.")
@click.option("--count", type=click.IntRange(1), help="Stop after so many positions.")
@security_options
def command(
    servers: tuple[Address, ...],
    tags: tuple[str, ...],
    late: bool,
    count: int | None,
    tls: Path | None,
    insecure: bool,
) -> None:
    """Print positions as JSON lines, from one server or from every shard."""
    from cirloc_central.client import Client
    from cirloc_deploy.watch import watch

    with Client(*servers, tls=tls, insecure=insecure).subscribe(tags, late) as subscription:
        watch(subscription, count)
