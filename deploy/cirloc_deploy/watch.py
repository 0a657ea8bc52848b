"""Positions or events as JSON lines."""

import json
import logging
import signal
import sys
from functools import lru_cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from cirloc_central.client import Subscription
from cirloc_central.event_client import EventSubscription
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.columns import Positions

log = logging.getLogger(__name__)

_LINE = (
    '{"tag":%d,"name":%s,"time":"%sZ","x":%.4f,"y":%.4f,"z":%.4f,"radius_m":%.3f,'
    '"tracked":[%.4f,%.4f,%.4f],"velocity":[%.3f,%.3f,%.3f],"receivers":%s,'
    '"z_assumed":%s,"late":%s,"z_radius_m":%s,"tracked_radius_m":%s,"time_in_doubt":%s,'
    '"address":%s}\n'
)


def watch(subscription: Subscription, count: int | None) -> None:
    """Print until `count` positions have come, or until SIGINT or SIGTERM."""
    _begin()
    missed = 0
    for positions, legend in subscription.batches():
        if subscription.missed > missed:
            log.warning("too slow: %d positions were skipped", subscription.missed - missed)
            missed = subscription.missed
        print(json_lines(positions[:count], legend), end="", flush=True)
        if count and (count := count - len(positions)) <= 0:
            return


def watch_events(subscription: EventSubscription, count: int | None) -> None:
    """Print until `count` events have come, or until SIGINT or SIGTERM."""
    _begin()
    for events, names in subscription.batches():
        for document in events[:count].documents(names):
            document["bookmark"] = subscription.bookmark(int(document["id"]))
            sys.stdout.write(json.dumps(document, separators=(",", ":")) + "\n")
        sys.stdout.flush()
        if count and (count := count - len(events)) <= 0:
            return


def _begin() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    log.info("subscribed")


def json_lines(positions: Positions, legend: pb.Legend) -> str:
    names, tags = tuple(legend.receivers), positions.tag.tolist()
    columns = (
        tags,
        [_quoted(legend.tag_names.get(tag)) for tag in tags],
        np.datetime_as_string(positions.utc_ns.view("M8[ns]"), "us").tolist(),
        *positions.position.T.tolist(),
        positions.radius_m.tolist(),
        *positions.tracked.T.tolist(),
        *positions.velocity.T.tolist(),
        [_receivers(names, row) for row in positions.used.view(f"V{len(names)}")[:, 0].tolist()],
        _flags(positions.z_radius_m == 0),
        _flags(positions.late),
        _metres(positions.z_radius_m),
        _metres(positions.tracked_radius_m),
        _flags(positions.time_in_doubt),
        [_quoted(legend.tag_addresses.get(tag)) for tag in tags],
    )
    return "".join([_LINE % row for row in zip(*columns, strict=True)])


def _flags(values: NDArray[np.bool_]) -> list[str]:
    return list(map(("false", "true").__getitem__, values.tolist()))


def _metres(values: NDArray[np.float32]) -> list[object]:
    """JSON has no NaN."""
    return list(np.where(np.isfinite(values), values.astype(float).round(3).astype(object), "null"))


_quoted = lru_cache(1 << 16)(json.dumps)


@lru_cache(1 << 12)
def _receivers(names: tuple[str, ...], used: bytes) -> str:
    return json.dumps(list(compress(names, used)), separators=(",", ":"))
