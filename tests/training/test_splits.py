import shutil

import numpy as np
import pytest

from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Labels, Measurements, Recording, write_recording
from cirloc_training.simulator import Scene, Track
from cirloc_training.simulator.tracks import Tracks
from cirloc_training.splits import SCHEMES, held_out, seen, split, trained_on

SCENE = Scene(receiver_count=3, track=Track(bursts=4000, segments=27))
MEANDER = Tracks(SCENE, 0).at(np.arange(4000))[0]


def labelled(path, labels, start=0):
    shape = (len(labels.tag), 3)
    cir, ticks = np.ones((*shape, 60, 2), np.int16), np.full(shape, start)
    windows = Measurements.from_dense(cir, ticks, np.ones(shape, bool))
    write_recording(path, SCENE.site, [(windows, labels)])
    return Recording(path)


@pytest.fixture(scope="module")
def meander(tmp_path_factory):
    with labelled(tmp_path_factory.mktemp("splits") / "meander.h5", MEANDER) as recording:
        yield recording


def gap_m(recording, rows, others):
    """The median distance from `rows` to the nearest of `others`."""
    position = recording.truth()
    return np.median(np.linalg.norm(position[rows, None] - position[others], axis=2).min(axis=1))


@pytest.mark.parametrize("text", ["2,6,7,8", " 2, 6 - 8,", "8;7;6;2;2", "2 6-8"])
def test_holdout_names_segments(meander, text):
    assert np.array_equal(
        held_out(meander, text), np.flatnonzero(np.isin(MEANDER.segment, [2, 6, 7, 8]))
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2,x", "cannot read 'x'"),
        ("", "cannot read"),
        ("6-2", "cannot read"),
        ("2.6", "cannot read"),
        ("27", "no segment 27"),
        ("0-26", "nothing .* to train on"),
    ],
)
def test_bad_holdout_is_explained(meander, text, message):
    with pytest.raises(CirlocError, match=message):
        split(meander, text)


@pytest.mark.parametrize("holdout", [None, "2,6", *SCHEMES])
def test_split_is_a_partition(meander, holdout):
    parts = split(meander, holdout)
    rows = np.concatenate([parts.train, parts.validation, parts.test])
    assert np.array_equal(np.sort(rows), np.arange(4000))
    assert 0.05 < len(parts.validation) / (4000 - len(parts.test)) < 0.11
    if holdout:
        assert np.array_equal(parts.test, held_out(meander, holdout))


def test_schemes_grow_harder(meander):
    parts = [split(meander, scheme, 0) for scheme in ("random", "short-slices", "long-slices")]
    random, short, long = (gap_m(meander, part.test, part.train) for part in parts)
    assert random < 0.12 < 0.2 < short < 0.4 < long
    assert set(MEANDER.segment[parts[2].test]) == {2, 6, 10, 14, 18, 22, 26}


def test_validation_is_spatial(meander):
    parts = split(meander)
    assert gap_m(meander, parts.validation, parts.train) > 0.4


def test_recording_without_segments(tmp_path):
    labels = Labels(MEANDER.time_s, MEANDER.tag, MEANDER.position)
    with labelled(tmp_path / "plain.h5", labels) as recording:
        parts = split(recording, "long-slices")
        assert gap_m(recording, parts.test, parts.train) > 0.4
        with pytest.raises(CirlocError, match="has no segments"):
            split(recording, "2")


def test_fixed_places_all_stay_in_training(tmp_path):
    position = np.repeat(np.arange(6.0), 100)[:, None] * [1, 0.5, 0]
    labels = Labels(np.arange(600) / 10, np.zeros(600, np.uint32), position)
    with labelled(tmp_path / "places.h5", labels) as recording:
        parts = split(recording)
    assert len(parts.validation) > 30
    assert np.bincount(parts.train // 100).min() > 60


def test_trained_on_follows_content_not_name(meander, tmp_path):
    rows = split(meander, "random").train
    entries = trained_on(meander, rows)
    with Recording(shutil.copy(meander.path, tmp_path / "renamed.h5")) as copy:
        assert np.array_equal(np.flatnonzero(seen(copy, entries)), rows)
    with labelled(tmp_path / "other.h5", MEANDER, start=5) as other:
        assert not seen(other, entries).any()
