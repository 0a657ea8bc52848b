"""The tracks of real agents and a real server are those that `cirloc locate` writes."""

import shutil

import h5py
import numpy as np
import pandas as pd

from tests.support import PATIENT, replay, succeed

SEGMENT = "2"


def test_live_tracks_equal_those_of_locate(local, recording, tmp_path):
    outcome, _ = replay(local, local.start(*PATIENT), recording, SEGMENT, rate_hz=500, tags=5)

    # The replay gave the bursts new times and tags, so `locate` must get those too.
    with h5py.File(as_played := shutil.copy(recording, tmp_path), "r+") as file:
        file["time_s"][outcome.row] = outcome.due_s
        file["tag"][outcome.row] = np.arange(len(outcome.row)) % 5 + 1
    out = tmp_path / "offline.csv"
    succeed("cirloc", "locate", local.bundle, as_played, "--holdout", SEGMENT, "--out", out)
    offline = pd.read_csv(out, index_col="burst").dropna(subset="x")

    live, rows = outcome.positions, outcome.row[outcome.burst]
    assert sorted(rows) == offline.index.tolist()
    assert len(rows) > 0.9 * len(outcome.row)
    offline = offline.loc[rows]
    tracked = offline[["tracked_x", "tracked_y", "tracked_z"]].to_numpy()
    assert np.abs(tracked - live.position).max() > 0.05  # or the rest would prove nothing
    np.testing.assert_allclose(live.tracked, tracked, atol=0.005)
    np.testing.assert_allclose(live.tracked_radius_m, offline.tracked_radius_m, atol=0.005)
    np.testing.assert_allclose(live.z_radius_m, offline.z_radius_m, atol=0.005)
