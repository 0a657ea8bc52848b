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
def command(
    site: Path,
    out: Path,
    host: tuple[str, ...],
    subscriber: tuple[str, ...],
    admin: tuple[str, ...],
    days: int,
    renew: bool,
) -> None:
    """Make or renew a site's authority and certificates.

    SITE is a site file or a bundle. The server and each agent, subscriber and administrator get a
    folder, which is what their --tls option takes. Run it again to add or renew.
    """
    from cirloc_deploy.hosts.certificates import issue
    from cirloc_shared.bundle import Bundle

    for each in issue(Bundle.read(site).manifest.site, out, host, subscriber, admin, days, renew):
        click.echo(f"{each.action:8} until {each.expires:%Y-%m-%d}  {each.folder}")
