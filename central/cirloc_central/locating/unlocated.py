"""Notices tags that are heard, but get no position."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import REFUSALS
from cirloc_shared.site import Site
from cirloc_shared.status import Alarm

LEAST_BURSTS, LEAST_S = 5, 5.0
"""So many bursts in a row must be refused, over so long. A tag may lose one now and then."""
GONE_S = 60.0
"""A tag that has not been heard for so long has left."""
MOST_NAMED, MOST_WATCHED = 10, 4096


@dataclass(slots=True)
class _Streak:
    first_s: float
    last_s: float = 0.0
    bursts: int = 0
    reason: str = ""  # of the latest refusal


class Unlocated:
    def __init__(self, site: Site) -> None:
        self._names = site.tag_names
        self._streaks: dict[int, _Streak] = {}  # by tag
        self._located: list[NDArray[np.uint32]] = []
        self._refused: list[tuple[NDArray[np.uint32], NDArray[np.uint8]]] = []

    def note_located(self, tag: NDArray[np.uint32]) -> None:
        self._located.append(tag)

    def note_refused(self, tag: NDArray[np.uint32], refusal: NDArray[np.uint8]) -> None:
        self._refused.append((tag, refusal))

    def update(self, now_s: float) -> None:
        """Call it about twice a second."""
        if self._refused:
            tag, refusal = (np.concatenate(c)[::-1] for c in zip(*self._refused, strict=True))
            tags, latest, counts = np.unique(tag, return_index=True, return_counts=True)
            rows = zip(tags.tolist(), refusal[latest].tolist(), counts.tolist(), strict=True)
            for each, reason, count in islice(rows, MOST_WATCHED):
                if each in self._streaks or len(self._streaks) < MOST_WATCHED:
                    streak = self._streaks.setdefault(each, _Streak(now_s))
                    streak.last_s, streak.reason = now_s, REFUSALS[reason]
                    streak.bursts += count
        if self._streaks:
            located = np.concatenate([np.empty(0, np.uint32), *self._located])
            found = np.isin(list(self._streaks), located).tolist()
            self._streaks = {
                tag: streak
                for (tag, streak), is_found in zip(self._streaks.items(), found, strict=True)
                if not is_found and now_s - streak.last_s < GONE_S
            }
        self._located, self._refused = [], []

    def forget(self, tag: int) -> None:
        self._streaks.pop(tag, None)

    def alarms(self, addresses: Mapping[int, str]) -> Iterator[Alarm]:
        lost = [
            (tag, streak)
            for tag, streak in self._streaks.items()
            if streak.bursts >= LEAST_BURSTS and streak.last_s - streak.first_s >= LEAST_S
        ]
        for tag, streak in lost[:MOST_NAMED]:
            name = self._names.get(tag) or addresses.get(tag, str(tag))
            yield Alarm(
                "not located", name, f"tag {name} is heard but not located: {streak.reason}"
            )
        if (more := len(lost) - MOST_NAMED) > 0:
            yield Alarm("not located", "more tags", f"{more} more tags are heard but not located")
