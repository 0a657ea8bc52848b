"""`cirloc certs`"""

from pathlib import Path

import click

from cirloc_shared.console import EXISTING, NEW, Command


@click.command(cls=Command)
@click.argument("site", type=EXISTING)
@click.option("--out", type=NEW, required=True, help="The folder of the site's certificates.")
@click.option("--host", multiple=True, help="Another name or IP address of a server or the proxy.")
@click.option("--subscriber", multiple=True, help="Someone who may read positions.")
@click.option("--admin", multiple=True, help="Someone who may also change the bundle.")
@click.option("--days", type=click.IntRange(1, 3650), default=730, help="How long they are valid.")
@click.option("--renew", is_flag=True, help="Renew all, not only those that end within 90 days.")
@click.option(
    "--revoke",
    metavar="ROLE:NAME",
    multiple=True,
    help="Shut this key out. A receiver that is still in the site gets a new one.",
)
def command(
    site: Path,
    out: Path,
    host: tuple[str, ...],
    subscriber: tuple[str, ...],
    admin: tuple[str, ...],
    days: int,
    renew: bool,
    revoke: tuple[str, ...],
) -> None:
    """Make, renew or revoke a site's certificates.

    SITE is a site file or a bundle. The server and each agent, subscriber and administrator get a
    folder, which is what their --tls option takes. Run it again to add or renew.
    """
    from cirloc_deploy.hosts import certificates
    from cirloc_shared.bundle import Bundle

    loaded = Bundle.read(site).manifest.site
    for identity in certificates.revoke(out, revoke):
        click.echo(f"revoked  {identity}: servers refuse it once they have {out / 'server'} anew")
    for each in certificates.issue(loaded, out, host, subscriber, admin, days, renew):
        click.echo(f"{each.action:8} until {each.expires:%Y-%m-%d}  {each.folder}")
