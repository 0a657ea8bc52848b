import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic
from cirloc_shared.recording import Recording, write_recording
from cirloc_shared.site import Receiver


def read_all(path, site=None):
    with Recording(path, site) as recording:
        parts = [chunk for _, chunk in recording.chunks()]
        return recording.site, type(parts[0]).concatenate(parts)


def test_receivers_are_matched_by_name(recording):
    site, own = read_all(recording)
    other = replace(site, receivers=(Receiver("new", (0, 0, 0)), *site.receivers[:0:-1]))
    seen = read_all(recording, other)[1]
    assert not seen.heard[:, 0].any()
    np.testing.assert_array_equal(seen.cir[:, 1:], own.cir[:, :0:-1])


def test_another_radio_or_site_is_refused(recording):
    site = read_all(recording)[0]
    with pytest.raises(CirlocError, match=r"another radio.*taps is 60, not 64"):
        Recording(recording, replace(site, radio=replace(site.radio, taps=64)))
    moved = (replace(site.receivers[0], position=(9, 9, 9)), *site.receivers[1:])
    with pytest.raises(CirlocError, match="another site: receiver '0'"):
        Recording(recording, replace(site, receivers=moved))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("position", np.full((5000, 3), np.nan), "position: NaN"),
        ("position", np.zeros((5000, 2)), r"position: has shape \[5000, 2\]"),
        ("window_start", np.zeros((5000, 8)), "window_start: holds float64"),
        ("heard", h5py.ExternalLink("other.h5", "heard"), "heard: this dataset is missing"),
    ],
)
def test_a_bad_dataset_is_named(recording, tmp_path, name, value, message):
    path = shutil.copy(recording, tmp_path)
    with h5py.File(path, "r+") as file:
        del file[name]
        file[name] = value
    with pytest.raises(CirlocError, match=message):
        Recording(path)


def test_a_truncated_or_later_file_is_refused(recording, tmp_path):
    (tmp_path / "cut.h5").write_bytes(recording.read_bytes()[:100_000])
    with pytest.raises(CirlocError, match="not a whole HDF5 recording"):
        Recording(tmp_path / "cut.h5")
    with h5py.File(path := shutil.copy(recording, tmp_path), "r+") as file:
        file.attrs["format"] = 99
    with pytest.raises(CirlocError, match="later cirloc"):
        Recording(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(recording, tmp_path):
    (out := tmp_path / "out.h5").write_bytes(b"old")
    with pytest.raises(CirlocError, match="no bursts"):
        write_recording(out, read_all(recording)[0], [], force=True)
    assert [(path, path.read_bytes()) for path in tmp_path.iterdir()] == [(out, b"old")]


def test_force_never_replaces_a_folder_of_other_things(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(CirlocError, match="other things"), atomic(tmp_path, True, "manifest.json"):
        pass
