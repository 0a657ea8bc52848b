"""`cirloc upgrade`"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from cirloc_shared.address import Address
from cirloc_shared.console import ADDRESS, EXISTING, Command, security_options


@click.command(cls=Command)
@click.argument("bundle", type=EXISTING)
@click.argument("servers", metavar="[HOST:PORT]...", type=ADDRESS, nargs=-1)
@security_options
def command(bundle: Path, servers: tuple[Address, ...], tls: Path | None, insecure: bool) -> None:
    """Change running servers and their agents over to BUNDLE, with no gap in the positions.

    In place of BUNDLE, give an edited site file: the servers take its site, and keep their model.
    """
    from cirloc_central.client import Client
    from cirloc_edge.encoder import Encoder
    from cirloc_shared.bundle import Bundle

    loaded = Bundle.read(bundle)
    for receiver in loaded.manifest.site.names:  # also those whose agent is away just now
        Encoder(loaded, receiver)
    client = Client(*servers, tls=tls, insecure=insecure)
    report(client.servers, client.upgrade(loaded))


def report(servers: list[Address], changes: Iterable[Any]) -> None:
    for address, change in zip(servers, changes, strict=True):
        old, new = change.old_bundle_id, change.new_bundle_id
        encoders = "new encoders" if change.encoders_changed else "the same encoders"
        what = f"already runs {new}" if old == new else f"went from {old} to {new}, with {encoders}"
        click.echo(f"{address} {what}")
        for line in change.changes:
            click.echo(f"  {line}")
