"""Notices where the hall is no longer as the model knows it, as after a rack has been moved.

The floor is cut into squares. Each remembers how poor each receiver's links were for the last few
tags in it. A square has changed if, for some receiver, the tags' mean is well outside what the
bundle's link map has in that square and the four beside it. Several such squares make an alarm.
"""

from collections.abc import Iterator
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.link_map import (
    RECEIVER_STEP,
    Y_STEP,
    Integers,
    at_usual_height,
    poorness,
    read_link_map,
    square_indices,
    square_of,
)
from cirloc_central.locating.visits import Visits
from cirloc_shared.bundle import SURVEY_CELL_M, Manifest
from cirloc_shared.columns import Fixes
from cirloc_shared.status import Alarm

LEAST_VISITS = 3.5
"""A link is judged once its tags add up to so many full visits, which takes four or more."""
POORER = 0.2
"""How far above the map's range the poorness must be, beyond its deviation between the tags.

A rack shadows all tags alike, and a wearer only one.
"""
BETTER = 0.3
"""Or how far below that range."""
LEAST_AROUND = 3
"""The map must know so many of those five squares, or the edge of a shadow could be missing."""
WORSE = 2.0
"""Without links, a burst is poor if its radius is so many times the survey's."""

NEAR_M, RAISE_SQUARES = 10.0, 8
"""So many changed squares within this distance of one of them raise an alarm."""
SMALL_MAP_SHARE = 0.25
"""On a small map, this share of all squares is enough."""
REACH_M, KEEP_SQUARES = 20.0, 2
"""An alarm stands for all within this distance, and lasts while so many squares there differ."""
MOST_BURSTS = 1000
"""Of the bursts between two updates, so many are looked at."""
MOST_CHANGED = 500
"""Of the changed squares that no alarm covers, one update looks at so many."""


class MappedLinks:
    """The `links` that can be judged, and the `low`est and `high`est poorness around each."""

    def __init__(self, manifest: Manifest) -> None:
        self._usual_m = manifest.usual_height_m
        link, poor = read_link_map(manifest.site.names, manifest.link_map)
        steps = np.array([0, 1, -1, Y_STEP, -Y_STEP]) * RECEIVER_STEP
        around = _find(link, link[:, None] + steps)
        enough = (around >= 0).sum(axis=1) >= LEAST_AROUND
        values = poor[np.where(around >= 0, around, around[:, :1])[enough]]
        self.links, self.low, self.high = link[enough], values.min(axis=1), values.max(axis=1)

    def live(self, fixes: Fixes, working: float) -> tuple[Integers, NDArray[np.float32]]:
        """[burst, slot]: each link's index in `links`, or -1, and its poorness."""
        number = square_of(fixes.position)[:, None] * RECEIVER_STEP + fixes.links.receiver
        judged = (fixes.links.weight > 0) & at_usual_height(fixes, self._usual_m)[:, None]
        return np.where(judged, _find(self.links, number), -1), poorness(fixes.links)


class SurveyedRadii:
    """The same for a head that says nothing of its links.

    Each surveyed square has one stand-in link, whose poorness is 1 where the error radius is far
    above the survey's, and else 0. It has changed if that is so for most bursts.
    """

    def __init__(self, manifest: Manifest) -> None:
        survey = np.array(manifest.survey_radius_m).reshape(-1, 3)
        squares, first = np.unique(square_of(survey), return_index=True)
        self.links, self._radius_m = squares * RECEIVER_STEP, survey[first, 2]
        self.low, self.high = np.zeros(len(squares)), np.full(len(squares), 0.5 - POORER)

    def live(self, fixes: Fixes, working: float) -> tuple[Integers, NDArray[np.float32]]:
        link = _find(self.links, square_of(fixes.position)[:, None] * RECEIVER_STEP)
        radius_m = fixes.radius_m[:, None] * working**1.5  # as it would be with all receivers
        return link, (radius_m > WORSE * self._radius_m[link]).astype(np.float32)


class Misfit:
    def __init__(self, manifest: Manifest) -> None:
        self._known = MappedLinks(manifest) if manifest.link_map else SurveyedRadii(manifest)
        self._squares, self._square_of_link = np.unique(
            self._known.links // RECEIVER_STEP, return_inverse=True
        )
        self._centres_m = (square_indices(self._squares) + 0.5) * SURVEY_CELL_M
        self._visits = Visits(len(self._squares), self._square_of_link)
        self._changed = np.zeros(len(self._known.links), bool)
        self._raised: list[int] = []  # indices into `_squares`
        self._waiting: list[tuple[NDArray[np.uint32], Fixes]] = []
        self._room = MOST_BURSTS

    def observe(self, tag: NDArray[np.uint32], fixes: Fixes) -> None:
        """Take in located bursts."""
        if self._room > 0 and len(self._squares):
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
        link, poor = self._known.live(fixes, working)
        self._visits.add(tag, square, link, poor)
        self._judge(np.unique(link[link >= 0]))
        self._raise_and_clear()

    def forget(self, tag: int) -> None:
        self._waiting = [(tags[tags != tag], fixes[tags != tag]) for tags, fixes in self._waiting]
        self._visits.forget(tag)

    def alarms(self) -> Iterator[Alarm]:
        for x, y in self._centres_m[self._raised]:
            place = f"x = {x:g} m, y = {y:g} m"
            yield Alarm(
                "area",
                place,
                f"the hall has changed near {place}, and tags no longer fit the model; record "
                "some minutes of traffic, and run `cirloc train traffic.h5 --from MODEL`",
            )

    def _judge(self, link: Integers) -> None:
        visits, poor, deviation = self._visits.of(link)
        poorer = poor - deviation > self._known.high[link] + POORER
        better = poor < self._known.low[link] - BETTER
        self._changed[link] = (visits >= LEAST_VISITS) & (poorer | better)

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
