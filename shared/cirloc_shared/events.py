"""What happens to tags: they enter and leave zones, and are lost and found."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Columns

KINDS = ("enter", "leave", "lost", "found")
ENTER, LEAVE, LOST, FOUND = range(len(KINDS))


@dataclass(frozen=True, slots=True)
class Events(Columns):
    """In the order of their ids, which for each tag is the order of time."""

    id: NDArray[np.int64]  # [event], rising on each server, and unique in the site
    time_ns: NDArray[np.int64]  # [event], UTC
    kind: NDArray[np.uint8]  # [event], an index into KINDS
    tag: NDArray[np.uint32]  # [event]
    zone: NDArray[np.object_]  # [event], its name; "" for lost and found

    @classmethod
    def empty(cls) -> "Events":
        kinds = (np.int64, np.int64, np.uint8, np.uint32, object)
        columns: list[Any] = [np.empty(0, kind) for kind in kinds]
        return cls(*columns)

    def documents(self, tag_names: Mapping[int, str]) -> list[dict[str, Any]]:
        """Each event as a JSON object. An id is text, since JavaScript would round the number."""
        times = np.datetime_as_string(self.time_ns.astype("M8[ns]"), "us", "UTC")
        columns = (self.id, times, self.kind, self.tag, self.zone)
        return [
            {
                "event": KINDS[kind],
                "zone": zone or None,
                "tag": tag,
                "name": tag_names.get(tag),
                "time": time,
                "id": str(number),
            }
            for number, time, kind, tag, zone in zip(*(c.tolist() for c in columns), strict=True)
        ]
