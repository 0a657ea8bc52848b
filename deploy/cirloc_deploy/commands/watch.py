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
@click.option("--events", is_flag=True, help="Print enter, leave, lost and found, not positions.")
@click.option(
    "--after", metavar="BOOKMARK", help="With --events: go on after this one; 0 gives all."
)
@click.option("--count", type=click.IntRange(1), help="Stop after so many lines.")
@security_options
def command(
    servers: tuple[Address, ...],
    tags: tuple[str, ...],
    late: bool,
    events: bool,
    after: str | None,
    count: int | None,
    tls: Path | None,
    insecure: bool,
) -> None:
    """Print positions or events as JSON lines, from one server or from every shard."""
    from cirloc_central.client import Client
    from cirloc_deploy.watch import watch, watch_events

    if after is not None and not events:
        raise click.UsageError("--after needs --events")
    client = Client(*servers, tls=tls, insecure=insecure)
    if events:
        with client.events(tags, after) as news:
            watch_events(news, count)
    else:
        with client.subscribe(tags, late) as subscription:
            watch(subscription, count)
