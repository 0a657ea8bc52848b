"""Finds the receivers' timing offsets, from reference tags or else from a survey."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.calibration import Calibration, by_name, nan_median
from cirloc_shared.preparation import Preparation
from cirloc_shared.recording import MOVED_M, Measurements, Recording, Reference
from cirloc_shared.site import Site
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase
from cirloc_training.ranges import Matrix, Ranges
from cirloc_training.splits import Rows

SURVEY_BURSTS, BURSTS_A_RECEIVER = 4000, 30
"""More bursts than the larger of these do not make the offsets better."""


def calibrate(recordings: Sequence[Recording], rows: Sequence[Rows] | None = None) -> Calibration:
    """The offsets of recordings that are seen through one site.

    Reference tags decide where there are any. Otherwise the survey does: only its `rows` (an array
    for each recording; all by default) are read. Without receiver coordinates, flight time cannot
    be told from delay, and the offsets just centre each receiver's arrival times.
    """
    site = recordings[0].site
    rows = rows or [np.arange(len(recording)) for recording in recordings]
    references = [recording.reference for recording in recordings if recording.reference]
    places, at_places = _reference_arrivals(site, references)
    offset_m = np.full(len(site.names), np.nan)
    excess = None
    if site.positions is not None and len(places):
        excess = Ranges.from_dense(at_places - ranges_m(places, site.positions))
        offset_m = excess.receiver_effects()
    by_reference = ~np.isnan(offset_m)
    if not by_reference.all():
        by_survey = _survey_offsets(recordings, rows)
        if excess and excess.is_sparse:  # the reference tags may reach no receiver in common
            offset_m = excess.receiver_effects(by_survey)
        # A receiver that hears no reference tag joins the others through the survey.
        level = np.nan_to_num(nan_median((offset_m - by_survey)[None], 1))
        offset_m = np.where(by_reference, offset_m, by_survey + level)
    baselines = {}
    for tag in site.reference_tags:
        near = np.linalg.norm(places - tag.position, axis=1) <= MOVED_M
        if near.any():
            baselines[str(tag.id)] = by_name(site, at_places[near.argmax()] - offset_m)
    offset_s = by_name(site, offset_m / LIGHT_M_PER_S)
    if by_reference.any():
        return Calibration("reference tags", offset_s, baselines)
    return Calibration("survey" if offset_s else "none", offset_s, baselines)


def reference_errors_m(site: Site, calibration: Calibration) -> Matrix:
    """[reference tag, receiver], how far each path is from what the offsets say; NaN if unheard."""
    assert site.positions is not None
    places = np.array([tag.position for tag in site.reference_tags]).reshape(-1, 3)
    excess_m = calibration.baselines(site) - ranges_m(places, site.positions)
    error_m: Matrix = np.abs(excess_m - nan_median(excess_m, 1)[:, None])
    return error_m


def arrivals_m(site: Site, measurements: Measurements) -> Ranges:
    """The uncalibrated first paths. One that is alone in its burst is left out."""
    prepared = Preparation("timing").preparer(site.radio)(measurements.windows)
    usable, burst = prepared.usable, measurements.burst
    kept = usable & (np.bincount(burst[usable], minlength=len(measurements))[burst] > 1)
    base, no_offset = TimeBase.of(site.radio), np.zeros(len(site.receivers))
    return Ranges.at_taps(measurements.only(kept), base, prepared.shift_taps[kept], no_offset)


def ranges_m(places: NDArray[np.floating], receivers: Matrix) -> Matrix:
    """[place, receiver] distances between [place, 3] and [receiver, 3]."""
    distances: Matrix = np.linalg.norm(places[:, None] - receivers, axis=2)
    return distances


def _reference_arrivals(site: Site, references: Sequence[Reference]) -> tuple[Matrix, Matrix]:
    """The reference tags' [place, 3], and their typical arrivals [place, receiver] in metres."""
    if not references:
        return np.empty((0, 3)), np.empty((0, len(site.names)))
    arrivals = Ranges.concatenate([arrivals_m(site, each.measurements) for each in references])
    position = np.concatenate([each.position for each in references])
    places, counts = np.unique(position, axis=0, return_counts=True)
    groups = np.split(np.lexsort(position.T[::-1]), np.cumsum(counts)[:-1])
    return places, np.array([arrivals[rows].receiver_effects() for rows in groups])


def _survey_offsets(recordings: Sequence[Recording], rows: Sequence[Rows]) -> Matrix:
    site, receivers = recordings[0].site, recordings[0].site.positions
    most = max(SURVEY_BURSTS, BURSTS_A_RECEIVER * len(site.receivers))
    share = most / max(1, sum(map(len, rows)))
    parts = [Ranges.from_dense(np.empty((0, len(site.receivers))))]
    for recording, own in zip(recordings, rows, strict=True):
        if receivers is not None and recording.labels.position is None:
            continue
        sample = own[np.random.default_rng(0).random(len(own)) < share]
        for chunk, measurements in recording.chunks(sample):
            part = arrivals_m(site, measurements)
            if receivers is not None:
                part = part.less(part.distances_m(recording.truth()[chunk], receivers))
            parts.append(part)
    excess = Ranges.concatenate(parts)
    return excess.receiver_effects() if receivers is None else _earliest(excess)


def _earliest(excess: Ranges) -> Matrix:
    """The [receiver] term of `excess = burst's term + receiver's term + a delay that is >= 0`.

    Blocked paths are always late, so both terms are taken near the early end of their values.
    """
    effect, excess_m = excess.receiver_effects(), excess.range_m
    if excess.heard.any():
        for _ in range(10):
            sent_m = _quantile(excess_m - effect[excess.receiver], 0.3)
            effect = _quantile(excess.by_receiver(excess_m - sent_m[:, None]), 0.1)
    centred: Matrix = effect - nan_median(effect[None], 1)
    return centred


def _quantile(values: Matrix, share: float) -> Matrix:
    """Of each row, leaving out NaN."""
    count = np.sum(~np.isnan(values), axis=1, keepdims=True)
    return np.take_along_axis(np.sort(values, axis=1), (count * share).astype(int), 1)[:, 0]
