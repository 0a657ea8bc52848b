"""Recordings from free-running clocks, seen as if their receivers had shared one."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_central.clocks.filter import Beacon, ClockFilter
from cirloc_central.clocks.history import ClockHistory
from cirloc_central.clocks.paths import BeaconPaths
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Bursts
from cirloc_shared.errors import CirlocError
from cirloc_shared.measurements import Measurements, Synchronised
from cirloc_shared.preparation import Preparation
from cirloc_shared.recording import MOVED_M, Recording
from cirloc_shared.site import Site
from cirloc_shared.timebase import TimeBase
from cirloc_training.links.radio import describe_radio

SURVEY_BURSTS = (100, 200)
"""Without a model, the paths' delays are found in passes over so many bursts of each beacon."""


def open_recording(path: Path | str, seen_by: Manifest | Site | None = None) -> Recording:
    """Open a recording of any site so that its bursts are on one clock.

    To locate with a model, give its manifest, whose timing offsets go with its beacons' paths.
    """
    site = seen_by.site if isinstance(seen_by, Manifest) else seen_by
    recording = Recording(path, site)
    if recording.site.radio.clocks == "shared":
        return recording
    with recording:
        if not isinstance(seen_by, Manifest):
            return FreeRecording(path, site)
        paths = BeaconPaths.of(seen_by.site, seen_by.calibration)
        return FreeRecording(path, site, seen_by.preparation, paths.delay_m)


def open_like(path: Path | str, first: Recording) -> Recording:
    """Open another recording of the site of `first`, with the same timing offsets."""
    if isinstance(first, FreeRecording):
        return FreeRecording(path, first.site, first.preparation, first.delay_m)
    return Recording(path, first.site)


class FreeRecording(Recording):
    """Its `chunks` and `reference` are `Synchronised`, by the filter that the server runs.

    `delay_m` [reference tag, receiver] are the delays of the beacons' paths, as `preparation`
    measures them. By default, both are found from the recording.
    """

    def __init__(
        self,
        path: Path | str,
        site: Site | None = None,
        preparation: Preparation | None = None,
        delay_m: NDArray[np.float64] | None = None,
    ) -> None:
        super().__init__(path, site)
        try:
            self._follow_clocks(preparation, delay_m)
        except BaseException:
            self.__exit__()
            raise

    def chunks(
        self, rows: NDArray[np.int64] | None = None
    ) -> Iterator[tuple[NDArray[np.int64], Measurements]]:
        for part, measurements in super().chunks(rows):
            yield part, self._synchronised(measurements, self.labels.time_s[part])

    def _follow_clocks(
        self, preparation: Preparation | None, delay_m: NDArray[np.float64] | None
    ) -> None:
        site, reference = self.site, self.reference
        if reference is None or reference.time_s is None:
            raise CirlocError(
                f"{self.path}: free clocks need beacons: the reference tags' bursts from all of "
                "the recording, with their time_s, in the group 'reference'"
            )
        if preparation is None:
            preparation = describe_radio(site.radio, reference.measurements.windows)[0]
        self.preparation = Preparation("timing") if preparation.kind == "paper" else preparation
        self._base = TimeBase.of(site.radio)
        beacons = sorted(self._beacons(), key=lambda beacon: beacon.host_s)
        if not beacons:
            raise CirlocError(f"{self.path}: no two receivers hear a reference tag of the site")
        self.delay_m = _surveyed(site, beacons) if delay_m is None else delay_m
        self.clocks = ClockHistory(self._base, BeaconPaths(site, self.delay_m))
        for beacon in beacons:
            self.clocks.add(beacon)
        windows = self._synchronised(reference.measurements, reference.time_s)
        self.reference = replace(reference, measurements=windows)

    def _beacons(self) -> Iterator[Beacon]:
        """With the arrival times that the agents would send."""
        site, prepare = self.site, self.preparation.preparer(self.site.radio)
        places = np.array([tag.position for tag in site.reference_tags]).reshape(-1, 3)
        for part in self.reference_chunks():
            assert part.time_s is not None
            prepared = prepare(part.measurements.windows)
            links = part.measurements.only(prepared.usable)
            t_cir = links.counters(self._base, prepared.shift_taps[prepared.usable])
            near = np.linalg.norm(part.position[:, None] - places, axis=2) <= MOVED_M
            for row in np.flatnonzero(near.any(axis=1) & (links.link_count > 1)):
                own, time_s = slice(*links.burst.searchsorted([row, row + 1])), part.time_s[row]
                receiver = links.receiver[own].astype(np.int64)
                yield Beacon(int(near[row].argmax()), float(time_s), receiver, t_cir[own])

    def _synchronised(self, raw: Measurements, time_s: NDArray[np.float64]) -> Synchronised:
        no_tag, counter = np.zeros(len(raw), np.uint32), raw.counters(self._base)
        slots = Bursts.from_links(no_tag, raw.burst, raw.receiver, counter, counter)
        timed = self.clocks(time_s, slots.receiver, slots.t_cir, slots.heard)
        known = raw.only(timed.known[slots.heard])
        ticks, fine_ticks = np.divmod(timed.t_cir[timed.known], 1 << self._base.shift)
        links = known.receiver, ticks, known.windows, fine_ticks.astype(np.int32)
        return Synchronised(raw.receivers, known.link_count, *links, timed.doubt_m[timed.known])


def _surveyed(site: Site, beacons: list[Beacon]) -> NDArray[np.float64]:
    delay_m = None
    for bursts in SURVEY_BURSTS:
        clocks = ClockFilter(TimeBase.of(site.radio), BeaconPaths(site, delay_m))
        for beacon in beacons[: bursts * len(site.reference_tags)]:
            clocks.add(beacon)
        delay_m = clocks.paths.delay_m
    assert delay_m is not None
    return delay_m
