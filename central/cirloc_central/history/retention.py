"""How long each tag's rows stay, and whether the size limit leaves room for that."""

import logging
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cirloc_central.history.event_log import EventLog
from cirloc_central.history.folder import DAMAGE, File, Folder
from cirloc_shared import schema
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import MAX_TAG_ID, Site
from cirloc_shared.status import Alarm, HistoryStatus

log = logging.getLogger(__name__)

DAY_S = 86_400
NEVER_NS = 2**63 - 1
LATEST_S = 3600.0
"""Rows go at most so long after their time is up, and sooner if they are kept for under a day."""
NEEDED_SHARE = 0.8
"""The alarm comes when the promised days need more of the size limit than this ..."""
JUDGED_SHARE = 0.05
"""... once so much of it is in use. A server's first minutes say little about its days."""
_GROUPS_FILE = "_groups.json"


@dataclass(frozen=True, slots=True)
class _Groups:
    """Whoever leaves is taken out of the site file. Their rows must not then stay for ever."""

    FORMAT: ClassVar[int] = 1

    of_tags: dict[str, str] = field(default_factory=dict)  # by id, for groups with `keep_days`
    format: int = FORMAT


class Retention:
    """For the history's thread, and for one site. Times are UTC."""

    def __init__(self, site: Site, folder: Folder, events: EventLog) -> None:
        self.site, self._folder, self._events = site, folder, events
        self.keep_days = {group.name: group.keep_days for group in site.groups if group.keep_days}
        self.period_s = min([LATEST_S / 2, *(d * DAY_S / 48 for d in self.keep_days.values())])
        self.problem = ""  # of the last sweep
        self._due_ns: dict[File, int] = {}  # when the first of a file's rows has to go
        self._path = folder.path / _GROUPS_FILE
        try:
            self._saved = schema.read(_Groups, self._path, "json")
        except FileNotFoundError:
            self._saved = _Groups()
        except (CirlocError, OSError) as error:
            log.warning("the groups of tags that have left the site file are lost: %s", error)
            self._saved = _Groups()
        groups = self._saved.of_tags | {str(tag.id): tag.group or "" for tag in site.tags}
        kept = {t: group for t, group in groups.items() if group in self.keep_days and t.isdigit()}
        self._groups = _Groups(kept)
        rows = sorted((int(t), round(self.keep_days[g] * DAY_S * 1e9)) for t, g in kept.items())
        # A last entry above every id keeps each search inside the arrays.
        self._tags, self._keep_ns = np.array([*rows, (MAX_TAG_ID + 1, NEVER_NS)], np.int64).T

    def sweep(self, now_ns: int) -> Iterator[None]:
        """Delete what is too old. It yields after each file, so that writing can go on."""
        try:
            self.problem = yield from self._sweep(now_ns)
        except OSError as error:
            self.problem = str(error)

    def _sweep(self, now_ns: int) -> Generator[None, None, str]:
        if self._groups != self._saved:
            self._folder.replace(self._path, [(0, schema.to_json(self._groups).encode())])
            self._saved = self._groups
        if not self._groups.of_tags:
            return ""
        due_ns, problem, since_ns = NEVER_NS, "", now_ns - int(self._keep_ns.min())

        def keep(tag: NDArray[np.uint32], time_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
            nonlocal due_ns
            place = self._tags.searchsorted(tag)
            ends_ns = np.where(self._tags[place] == tag, time_ns + self._keep_ns[place], NEVER_NS)
            due_ns = int(ends_ns.min(where=ends_ns > now_ns, initial=NEVER_NS))
            return ends_ns > now_ns

        self._events.sift(keep)
        old = [file for file in self._folder.all_files() if file.name.from_ns <= since_ns]
        self._due_ns = {file: self._due_ns.get(file, 0) for file in old}
        for file in [file for file in old if self._due_ns[file] <= now_ns]:
            try:
                self._folder.sift(file, keep)
                self._due_ns[file] = due_ns
            except DAMAGE as error:
                problem = f"{file.path}: {error}"
            yield
        return problem

    def status(self, now_ns: int) -> HistoryStatus:
        """The rate is that of the promised days, or of the whole history if there are none."""
        folder, now_s = self._folder, now_ns / 1e9
        oldest = next(iter(folder.files["positions"].values()), None)
        held_s = max(now_s - oldest.name.from_ns / 1e9, 0) if oldest else 0
        span_s = min(held_s, max(self.keep_days.values(), default=math.inf) * DAY_S)
        since_ns = (now_s - span_s) * 1e9
        size = sum(f.size - f.spare for f in folder.all_files() if f.name.end_ns >= since_ns)
        room_days = folder.max_bytes / size * span_s / DAY_S if size and span_s else None
        return HistoryStatus(
            folder.size, folder.max_bytes, held_s / DAY_S, room_days, self.keep_days
        )

    def alarms(self, status: HistoryStatus) -> Iterator[Alarm]:
        if self.problem:
            message = f"old rows cannot be deleted from the history: {self.problem}"
            yield Alarm("retention", str(self._folder.path), message)
        if status.room_days is None or status.size_bytes < JUDGED_SHARE * status.max_bytes:
            return
        for group, days in status.keep_days.items():
            if days > NEEDED_SHARE * status.room_days:
                needed_gb = status.max_bytes / 1e9 * days / (NEEDED_SHARE * status.room_days)
                yield Alarm(
                    "retention",
                    group,
                    f"group {group} is to be kept for {days:g} days, but the history's size limit "
                    f"holds about {status.room_days:.3g}; set --history-max-gb above "
                    f"{needed_gb:.3g}",
                )
