"""Links kept one by one behave as the dense arrays do, in memory and in a large site's file."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from cirloc_shared import recording
from cirloc_shared.errors import CirlocError
from cirloc_shared.measurements import Measurements
from cirloc_shared.recording import Labels, Recording, Reference, write_recording
from cirloc_shared.site import Radio, Receiver, Site

BURSTS, TAPS = 300, 8


def made_up(receivers, seed=0):
    """Dense `cir`, `window_start` and `heard`. Some bursts were heard by nobody."""
    random = np.random.default_rng(seed)
    heard = random.random((BURSTS, receivers)) < random.integers(4, size=(BURSTS, 1)) / receivers
    cir = random.integers(1, 999, (*heard.shape, TAPS, 2), np.int16) * heard[..., None, None]
    return cir, random.integers(2**60, size=heard.shape) * heard, heard


def assert_same(measurements, dense):
    for name, expected in zip(("cir", "window_start", "heard"), dense, strict=True):
        np.testing.assert_array_equal(getattr(measurements, name), expected)


def written(path, receivers):
    site = Site(Radio(1e9, 1e9, TAPS), tuple(Receiver(f"r{i}") for i in range(receivers)))
    links = Measurements.from_dense(*(dense := made_up(receivers)))
    halves = np.array_split(np.arange(BURSTS), 2)
    chunks = [(links[rows], Labels(rows * 0.1, rows.astype(np.uint32))) for rows in halves]
    write_recording(path, site, chunks, Reference(links[:9], np.zeros((9, 3))))
    return site, dense


@pytest.mark.parametrize("seed", range(5))
def test_selecting_and_concatenating_agree_with_dense_arrays(seed):
    dense, random = made_up(7, seed), np.random.default_rng(seed)
    links = Measurements.from_dense(*dense)
    picks = [random.integers(BURSTS, size=50), random.random(BURSTS) < 0.3, slice(9, None, -2)]
    for rows in [*picks, slice(0)]:
        assert_same(links[rows], [each[rows] for each in dense])
    together = [np.concatenate([each[rows] for rows in picks]) for each in dense]
    assert_same(Measurements.concatenate([links[rows] for rows in picks]), together)
    order = random.permutation(len(links.burst))
    shuffled = (column[order] for column in (links.burst, *links.link_columns()))
    np.testing.assert_array_equal(
        Measurements.from_links((BURSTS, 7), *shuffled).windows, links.windows
    )
    with pytest.raises(ValueError, match="read-only"):  # a change would be lost
        links.cir[0] = 0


@pytest.mark.parametrize(("receivers", "version"), [(48, 1), (49, 2), (1024, 2)])
def test_a_file_gives_back_what_was_written(tmp_path, monkeypatch, receivers, version):
    monkeypatch.setattr(recording, "CHUNK_TAPS", 20 * receivers)
    site, dense = written(path := tmp_path / "site.h5", receivers)
    with h5py.File(path) as file:
        stored = (BURSTS, receivers) if version == 1 else (dense[2].sum(),)
        assert (file.attrs["format"], file["cir"].shape) == (version, (*stored, TAPS, 2))
    fewer, rows = replace(site, receivers=site.receivers[:3:-1]), np.arange(5, BURSTS, 3)
    for seen_by, columns in ((None, slice(None)), (fewer, slice(None, 3, -1))):
        with Recording(path, seen_by) as opened:
            chunks = [chunk for _, chunk in opened.chunks(rows)]
            assert len(chunks) > 1
            assert_same(Measurements.concatenate(chunks), [each[rows, columns] for each in dense])
            assert_same(opened.reference.measurements, [each[:9, columns] for each in dense])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("link_count", 1, "link_count: adds up to 300, but cir has"),
        ("link_count", -1, "link_count: must be from 0 to 60"),
        ("receiver", 60, "receiver: must be from 0 to 59"),
        ("receiver", 7, "receiver: must rise within each burst"),
        ("reference/receiver", -1, "reference/receiver: must be from 0 to 59"),
    ],
)
def test_links_that_do_not_add_up_are_refused(tmp_path, name, value, message):
    written(path := tmp_path / "site.h5", 60)
    with h5py.File(path, "r+") as file:
        file[name][:] = value
    with pytest.raises(CirlocError, match=message), Recording(path) as opened:
        list(opened.chunks())
