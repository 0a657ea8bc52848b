"""`cirloc deploy`"""

from pathlib import Path
from typing import Any

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option


@click.command(cls=Command)
@click.argument("site", type=EXISTING)
@click.argument("bundle", type=EXISTING, required=False)
@click.option("--out", type=NEW, required=True, help="The folder to write.")
@click.option("--certs", type=EXISTING, help="The folder that `cirloc certs` wrote.")
@click.option("--insecure", is_flag=True, help="Do without TLS off loopback.")
@click.option("--capture", is_flag=True, help="Have the agents capture, for a survey.")
@click.option("--history", is_flag=True, help="Have the servers keep a history of positions.")
@click.option("--prefix", type=NEW, default="/opt/cirloc", help="cirloc's venv on the hosts.")
@force_option
def command(site: Path, bundle: Path | None, out: Path, force: bool, **settings: Any) -> None:
    """Write what each host of SITE needs: its part of BUNDLE, systemd units and certificates.

    Without BUNDLE, the hosts run from the site file alone, for bring-up and surveys.
    """
    from cirloc_deploy.hosts.deployment import Settings, deploy

    for host, units in deploy(site, bundle, out, Settings(**settings), force).items():
        click.echo(f"{out / host}: {' '.join(units)}")
