"""Notices where the hall is no longer as the model knows it, as after a rack has been moved.

The floor is cut into squares. Each remembers how poor each receiver's links were for the last few
tags in it. A square has changed if, for some receiver, the tags' mean is well outside what the
bundle's link map has in that square and the four beside it. Several such squares make an alarm.

A head that says nothing of its links has one stand-in link, which is poor where the error radius
is far above the survey's.
"""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.compiled import compiled
from cirloc_central.locating.link_map import (
    FULL_VISIT,
    RECEIVER_STEP,
    Y_STEP,
    Integers,
    poorness,
    read_link_map,
    square_indices,
    square_of,
)
from cirloc_shared.bundle import SURVEY_CELL_M, Manifest
from cirloc_shared.columns import Fixes
from cirloc_shared.status import Alarm

VISITS = 8
"""A square remembers so many different tags."""
LEAST_VISITS = 2.5
"""It is judged once they add up to so many full visits, which takes three tags or more."""
VISIT_MEMORY = 30
"""A tag's poorness in a square is the mean over about so many of its latest bursts there."""
MARGIN = 0.3
"""How far outside the map's range the poorness must be."""
LEAST_AROUND = 3
"""The map must know so many of those five squares, or the edge of a shadow could be missing."""
WORSE = 2.5
"""The stand-in link has changed where the radius is so many times the survey's."""

NEAR_M, RAISE_SQUARES = 10.0, 6
"""So many changed squares within this distance of one of them raise an alarm."""
SMALL_MAP_SHARE = 0.25
"""On a small map, this share of all squares is enough."""
REACH_M, KEEP_SQUARES = 20.0, 2
"""An alarm stands for all within this distance, and lasts while so many squares there differ."""
MOST_BURSTS = 1000
"""Of the bursts between two updates, so many are looked at."""
MOST_CHANGED = 500
"""Of the changed squares that no alarm covers, one update looks at so many."""


class Misfit:
    def __init__(self, manifest: Manifest) -> None:
        if link_map := getattr(manifest, "link_map", None):
            known = read_link_map(manifest.site.names, link_map)
            self._links, self._low, self._high = _usual_ranges(*known)
            self._survey_radius_m = None
        else:
            survey = np.array(manifest.survey_radius_m).reshape(-1, 3)
            squares, first = np.unique(square_of(survey), return_index=True)
            self._links, self._survey_radius_m = squares * RECEIVER_STEP, survey[first, 2]
            self._low, self._high = np.zeros(len(squares)), np.full(len(squares), 0.5 - MARGIN)
        self._squares, self._square_of_link = np.unique(
            self._links // RECEIVER_STEP, return_inverse=True
        )
        self._centres_m = (square_indices(self._squares) + 0.5) * SURVEY_CELL_M
        self._first_link = self._links.searchsorted(self._squares * RECEIVER_STEP)
        self._first_link = np.append(self._first_link, len(self._links))
        self._visitors = np.full((len(self._squares), VISITS), -1)  # tags
        self._last_burst = np.zeros_like(self._visitors)
        self._poor = np.zeros((len(self._links), VISITS), np.float32)  # the mean of each visit
        self._counts = np.zeros((len(self._links), VISITS), np.uint8)  # its bursts
        self._changed = np.zeros(len(self._links), bool)
        self._raised: list[int] = []  # indices into `_squares`
        self._waiting: list[tuple[NDArray[np.uint32], Fixes]] = []
        self._room, self._bursts = MOST_BURSTS, 0
        if len(self._links):  # load the compiled loop before the first burst
            none = np.empty(0, np.int64)
            self._note(none, none, none.reshape(0, 1), np.empty((0, 1)))

    def observe(self, tag: NDArray[np.uint32], fixes: Fixes) -> None:
        """Take in located bursts."""
        if self._room > 0 and len(self._links):
            rows = slice(self._room)
            self._waiting.append(
                (tag[rows], fixes[rows]) if len(tag) > self._room else (tag, fixes)
            )
            self._room -= len(tag)

    def update(self, working: float = 1.0) -> None:
        """`working` is the share of the receivers that worked; with fewer, any radius is larger."""
        waiting, self._waiting, self._room = self._waiting, [], MOST_BURSTS
        if not waiting or working < 0.5:
            return
        tags, parts = zip(*waiting, strict=True)
        tag, fixes = np.concatenate(tags), Fixes.concatenate(parts)
        square = _find(self._squares, square_of(fixes.position))
        tag, fixes, square = tag[square >= 0], fixes[square >= 0], square[square >= 0]
        if self._survey_radius_m is None:
            poor = poorness(fixes.links)
            link = _find(
                self._links, self._squares[square, None] * RECEIVER_STEP + fixes.links.receiver
            )
        else:
            radius_m = fixes.radius_m * working**1.5
            poor = (radius_m > WORSE * self._survey_radius_m[square]).astype(np.float32)[:, None]
            link = square[:, None]
        link = np.where(np.isnan(poor), -1, link)
        self._note(tag, square, link, poor)
        self._judge(np.unique(link[link >= 0]))
        self._raise_and_clear()

    def alarms(self) -> Iterator[Alarm]:
        for x, y in self._centres_m[self._raised]:
            place = f"x = {x:g} m, y = {y:g} m"
            yield Alarm(
                "area",
                place,
                f"the hall has changed near {place}, and tags no longer fit the model; record "
                "some minutes of traffic, and run `cirloc train traffic.h5 --from MODEL`",
            )

    def _note(
        self, tag: NDArray[Any], square: Integers, link: Integers, poor: NDArray[Any]
    ) -> None:
        state = self._visitors, self._last_burst, self._first_link, self._poor, self._counts
        bursts = tag.astype(np.uint32), square, np.array(link, order="C")
        _note_visits(*state, self._bursts, *bursts, np.array(poor, np.float32, order="C"))
        self._bursts += len(tag)

    def _judge(self, link: Integers) -> None:
        weight = np.minimum(self._counts[link], FULL_VISIT) / FULL_VISIT
        visits = weight.sum(axis=1)
        mean = (weight * self._poor[link]).sum(axis=1) / np.maximum(visits, LEAST_VISITS)
        outside = np.maximum(mean - self._high[link], self._low[link] - mean)
        self._changed[link] = (visits >= LEAST_VISITS) & (outside > MARGIN)

    def _raise_and_clear(self) -> None:
        changed = np.unique(self._square_of_link[self._changed])

        def within(squares: Integers | list[int], distance_m: float) -> NDArray[np.bool_]:
            """[square, changed square]"""
            apart_m = self._centres_m[squares, None] - self._centres_m[changed]
            return np.asarray(np.hypot(apart_m[..., 0], apart_m[..., 1]) <= distance_m)

        lasting = within(self._raised, REACH_M).sum(axis=1) >= KEEP_SQUARES
        self._raised = list(compress(self._raised, lasting))
        changed = changed[~within(self._raised, REACH_M).any(axis=0)][:MOST_CHANGED]
        neighbours = within(changed, NEAR_M).sum(axis=1)
        enough = np.clip(SMALL_MAP_SHARE * len(self._squares), KEEP_SQUARES + 1, RAISE_SQUARES)
        if neighbours.max(initial=0) >= enough:
            self._raised.append(int(changed[neighbours.argmax()]))


def _find(ordered: Integers, wanted: Integers) -> Integers:
    """The index of each of `wanted` in `ordered`, or -1."""
    index = np.minimum(ordered.searchsorted(wanted), len(ordered) - 1)
    return np.where(ordered[index] == wanted, index, -1)


def _usual_ranges(
    link: Integers, poor: NDArray[np.float64]
) -> tuple[Integers, NDArray[np.float64], NDArray[np.float64]]:
    """The links that can be judged, and the lowest and highest poorness around each."""
    steps = np.array([0, 1, -1, Y_STEP, -Y_STEP]) * RECEIVER_STEP
    around = _find(link, link[:, None] + steps)
    enough = (around >= 0).sum(axis=1) >= LEAST_AROUND
    values = poor[np.where(around >= 0, around, around[:, :1])[enough]]
    return link[enough], values.min(axis=1), values.max(axis=1)


@compiled
def _note_visits(
    visitors: Integers,
    last_burst: Integers,
    first_link: Integers,
    means: NDArray[np.float32],
    counts: NDArray[np.uint8],
    bursts_before: int,
    tag: NDArray[np.uint32],
    square: Integers,
    link: Integers,
    poor: NDArray[np.float32],
) -> None:
    """Add each burst to its tag's visit of its square. A new tag ends the oldest visit there."""
    for burst in range(len(tag)):
        here, visit = square[burst], 0
        for other in range(VISITS):
            if visitors[here, other] == tag[burst]:
                visit = other
                break
            if last_burst[here, other] < last_burst[here, visit]:
                visit = other
        if visitors[here, visit] != tag[burst]:
            for each in range(first_link[here], first_link[here + 1]):
                counts[each, visit] = 0
        visitors[here, visit], last_burst[here, visit] = tag[burst], bursts_before + burst + 1
        for slot in range(link.shape[1]):
            each = link[burst, slot]
            if each >= 0:
                counts[each, visit] = min(counts[each, visit] + 1, VISIT_MEMORY)
                means[each, visit] += (poor[burst, slot] - means[each, visit]) / counts[each, visit]
