"""`cirloc status`"""

import json
from dataclasses import asdict
from pathlib import Path

import click

from cirloc_shared.address import Address
from cirloc_shared.console import ADDRESS, Command, json_option, security_options
from cirloc_shared.status import ServerStatus


@click.command(cls=Command)
@click.argument("servers", metavar="[HOST:PORT]...", type=ADDRESS, nargs=-1)
@json_option
@security_options
def command(servers: tuple[Address, ...], as_json: bool, tls: Path | None, insecure: bool) -> None:
    """Show each receiver's health, the books and the alarms of running servers."""
    from cirloc_central.client import Client

    client = Client(*servers, tls=tls, insecure=insecure)
    for address, status in zip(client.servers, client.status(), strict=True):
        click.echo(json.dumps(asdict(status)) if as_json else _text(address, status))


def _text(address: Address, status: ServerStatus) -> str:
    rows = [
        [
            "receiver",
            "state",
            "records/s",
            "heard",
            "level dB",
            "clipped",
            "lost",
            "bad",
            "residual m",
            "drift ns",
        ]
    ]
    for each in status.receivers:
        row = [each.name, each.state, f"{each.records_per_s:.0f}", f"{each.heard_share:.0%}"]
        if agent := each.agent:
            row += ["-" if agent.level_db is None else f"{agent.level_db:.1f}"]
            row += [f"{agent.clipped_share:.0%}", str(agent.lost_datagrams)]
            row += [str(sum(agent.bad_datagrams.values()))]
        else:
            row += ["-"] * 4
        residual = "-" if each.residual_m is None else f"{each.residual_m:.2f}"
        rows.append([*row, residual, f"{each.drift_ns:.1f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        [
            f"{address}: bundle {status.bundle_id}, {status.positions_per_s:,.0f} positions a "
            f"second, p99 {status.latency_p99_ms:.1f} ms, {status.subscribers} subscribers",
            str(status.books),
            *("  ".join(map(str.rjust, row, widths)) for row in rows),
            *(f"ALARM: {alarm.message}" for alarm in status.alarms),
        ]
    )
