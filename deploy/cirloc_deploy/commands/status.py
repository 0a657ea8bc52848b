"""`cirloc status`"""

import json
from dataclasses import asdict
from pathlib import Path

import click

from cirloc_shared.address import Address
from cirloc_shared.console import ADDRESS, Command, json_option, security_options
from cirloc_shared.status import HistoryStatus, ServerStatus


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


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _history(history: HistoryStatus) -> list[str]:
    size = f"history: {history.size_bytes / 1e9:.3f} of {history.max_bytes / 1e9:g} GB"
    room = f", room for about {history.room_days:,.1f}" if history.room_days else ""
    ages = [f"group {name} for {days:g} days" for name, days in history.keep_days.items()]
    ages.append(f"{'other tags' if ages else 'every tag'} until the size limit is reached")
    return [f"{size}, {history.held_days:,.1f} days old{room}", f"kept: {', '.join(ages)}"]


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
            *(["ppm", "sync ns", "beacons/s"] if status.receivers[0].clock else ["drift ns"]),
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
        row.append(_number(each.residual_m, 2))
        if clock := each.clock:
            row += [_number(clock.rate_ppm, 2), _number(clock.sync_error_ns, 2)]
        rows.append([*row, _number(clock.beacons_per_s if clock else each.drift_ns, 1)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        [
            f"{address}: bundle {status.bundle_id}, {status.positions_per_s:,.0f} positions a "
            f"second, p99 {status.latency_p99_ms:.1f} ms, {status.subscribers} subscribers",
            str(status.books),
            *(_history(status.history) if status.history else ()),
            *("  ".join(map(str.rjust, row, widths)) for row in rows),
            *(f"ALARM: {alarm.message}" for alarm in status.alarms),
        ]
    )
