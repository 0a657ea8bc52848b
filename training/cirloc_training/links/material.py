"""What one training run learns from, and what it keeps aside to check itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from cirloc_shared.errors import CirlocError
from cirloc_shared.preparation import Preparation
from cirloc_shared.recording import Labels, Measurements, Recording
from cirloc_training.labelled import require_near_origin, thinned
from cirloc_training.links.observations import LEAST_LINKS, Observations, observe
from cirloc_training.links.site_calibration import reference_chunks
from cirloc_training.splits import Rows, held_out, split

MOST_SURVEYED, MOST_UNLABELLED = 200_000, 100_000
"""Bursts. Of more, a sample is taken: a run's steps could not get through them anyway."""
STRETCH_S = 20.0
"""Traffic is sampled in stretches of this length, which keeps its tracks."""
LEAST_BURSTS = 20
VALIDATION_SHARE, VALIDATION_M = 0.1, 2.0
LEFT_OUT_SHARE = 0.15
"""The end of each recording of traffic is left out of training."""
BETWEEN_RECORDINGS_S = 1e6
"""Each recording's times are moved on by this, so that no track runs from one into the next."""


@dataclass(frozen=True, slots=True)
class Choice:
    """For each recording, the rows of each part of `Material`."""

    survey: list[Rows]
    validation: list[Rows]
    traffic: list[Rows]
    left_out: list[Rows]

    @classmethod
    def of(cls, recordings: Sequence[Recording], holdout: str | None) -> "Choice":
        nothing, choice = np.empty(0, np.int64), cls([], [], [], [])
        unlabelled = sum(len(each) for each in recordings if each.labels.position is None)
        for recording in recordings:
            if recording.labels.position is None:
                share = MOST_UNLABELLED / unlabelled
                parts = (nothing, nothing, *_traffic_rows(recording, holdout, share))
            else:
                rows = split(recording, holdout, VALIDATION_SHARE, VALIDATION_M)
                require_near_origin(recording.truth()[rows.train])
                parts = (rows.train, rows.validation, nothing, nothing)
            for column, part in zip(choice.columns(), parts, strict=True):
                column.append(part)
        survey = thinned(choice.survey, MOST_SURVEYED)
        validation = thinned(choice.validation, int(MOST_SURVEYED * VALIDATION_SHARE))
        return replace(choice, survey=survey, validation=validation)

    def columns(self) -> tuple[list[Rows], ...]:
        return self.survey, self.validation, self.traffic, self.left_out

    def all_rows(self) -> list[Rows]:
        return [np.sort(np.concatenate(parts)) for parts in zip(*self.columns(), strict=True)]


@dataclass(frozen=True, slots=True)
class Material:
    survey: Observations
    validation: Observations  # stretches of the survey
    traffic: Observations
    left_out: Observations  # of the traffic
    reference: Observations

    @classmethod
    def read(
        cls, recordings: Sequence[Recording], choice: Choice, preparation: Preparation
    ) -> "Material":
        site = recordings[0].site
        shape = (0, len(site.receivers))
        nothing = (
            Measurements.from_dense(
                np.zeros((*shape, site.radio.taps, 2), np.int16),
                np.zeros(shape, np.int64),
                np.zeros(shape, bool),
            ),
            Labels(np.zeros(0), np.zeros(0, np.uint32)),
        )
        parts = [labelled_chunks(recordings, rows) for rows in choice.columns()]
        parts.append(iter(reference_chunks(recordings)))
        material = cls(*(observe(site.radio, preparation, chain([nothing], p)) for p in parts))
        if (count := len(material.survey) + len(material.traffic)) < LEAST_BURSTS:
            raise CirlocError(
                f"too few bursts: {count} to train on have a signal at {LEAST_LINKS} receivers"
            )
        return material


def labelled_chunks(
    recordings: Sequence[Recording], rows: Sequence[Rows]
) -> Iterator[tuple[Measurements, Labels]]:
    start_s = 0.0
    for recording, own in zip(recordings, rows, strict=True):
        labels = recording.labels
        time_s = labels.time_s - labels.time_s.min() + start_s
        start_s = time_s.max() + BETWEEN_RECORDINGS_S
        for at, bursts in recording.chunks(own):
            position = None if labels.position is None else labels.position[at]
            yield bursts, Labels(time_s[at], labels.tag[at], position)


def _traffic_rows(recording: Recording, holdout: str | None, share: float) -> tuple[Rows, Rows]:
    """About `share` of the ordinary tags' bursts: those to learn from, and those left out."""
    labels = recording.labels
    wanted = ~np.isin(labels.tag, [tag.id for tag in recording.site.reference_tags])
    if holdout is not None:
        wanted[held_out(recording, holdout)] = False
    if share < 1:
        # Each stretch is of one tag, so that a short recording of many tags can be sampled too.
        stretch = (labels.time_s - labels.time_s.min()) // STRETCH_S + 1j * labels.tag
        _, stretch = np.unique(stretch, return_inverse=True)
        turn = np.random.default_rng(0).permutation(stretch.max() + 1)[stretch]
        wanted[np.argsort(turn, kind="stable")[int(share * len(turn)) :]] = False
    rows = np.flatnonzero(wanted)
    if not len(rows):
        return rows, rows
    late = labels.time_s[rows] > np.quantile(labels.time_s[rows], 1 - LEFT_OUT_SHARE)
    return rows[~late], rows[late]
