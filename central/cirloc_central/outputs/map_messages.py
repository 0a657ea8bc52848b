"""What the map's page is told, as server-sent events. `static/stream.js` reads them."""

import base64
import dataclasses
import json
import zlib
from typing import Any

import numpy as np

from cirloc_central.outputs.inbox import Latest
from cirloc_shared.bundle import Manifest
from cirloc_shared.status import ReceiverStatus, ServerStatus


def message(kind: str, content: object) -> bytes:
    # A browser's JSON has no NaN, and a receiver's figures may well hold one.
    plain = json.loads(json.dumps(content), parse_constant=lambda _: None)
    return f"event: {kind}\ndata: {json.dumps(plain, separators=(',', ':'))}\n\n".encode()


def tags_message(kind: str, latest: Latest, now_s: float) -> bytes:
    """Rows of float64 in base64 (id, x, y, z, radius, z radius, age), made with no loop."""
    radii_m = latest.radius_m, latest.z_radius_m
    rows = np.column_stack([latest.tag, latest.tracked, *radii_m, now_s - latest.seen_s])
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), base64.b64encode(rows.astype("<f8").data))


def site_message(manifest: Manifest) -> bytes:
    site = manifest.site
    content = {
        "name": site.name,
        "receivers": [{"name": r.name, "position": r.position} for r in site.receivers],
        "references": [dataclasses.asdict(tag) for tag in site.reference_tags],
        "names": site.tag_names,
        "groups": site.tag_groups,
        "obstacles": site.obstacles,
        "zones": [{"name": z.name, "polygon": z.polygon, "z": z.z} for z in site.zones],
        "floors": [_floor(manifest, index) for index in range(len(site.floors))],
        "area": manifest.area,
        "height_m": manifest.height_m,
        "locating": manifest.head != "none",
    }
    return message("site", content)


def _floor(manifest: Manifest, index: int) -> dict[str, Any]:
    floor, address = manifest.site.floors[index], None
    if floor.plan and (plan := manifest.plan(floor)):
        # A page keeps showing an old image for as long as the address is the same.
        address = f"plans/{index}/{zlib.crc32(plan):x}.{floor.plan[-3:].lower()}"
    return {"name": floor.name, "z": floor.z, "corners": floor.corners, "plan": address}


def status_message(status: ServerStatus, **more: object) -> bytes:
    content = {
        "positions_per_s": status.positions_per_s,
        "latency_p99_ms": status.latency_p99_ms,
        "books": dataclasses.asdict(status.books),
        "unsent": status.unsent,
        "alarms": [alarm.message for alarm in status.alarms],
        "free_clocks": any(receiver.clock for receiver in status.receivers),
        "receivers": [_row(receiver) for receiver in status.receivers],
    }
    return message("status", content | more)


def _row(receiver: ReceiverStatus) -> list[Any]:
    """The columns of the page's table. A thousand receivers go to each viewer every second."""
    agent, clock = receiver.agent, receiver.clock
    figures = [
        receiver.records_per_s,
        100 * receiver.heard_share,
        agent.level_db if agent else None,
        100 * agent.clipped_share if agent else None,
        agent.lost_datagrams + sum(agent.bad_datagrams.values()) if agent else None,
        receiver.residual_m,
        *((clock.rate_ppm, clock.sync_error_ns) if clock else (receiver.drift_ns,)),
    ]
    return [receiver.name, receiver.state, *(each and round(each, 3) for each in figures)]
