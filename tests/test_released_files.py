"""The files that release 0.1.0 wrote open whole, and give the results that they gave then."""

import json
import shutil
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from tests.support import succeed

OLD = Path(__file__).parent / "fixtures" / "release-0.1.0"
RECORDING = OLD / "recording.h5"
HOLDOUT = ("--holdout", 2)
ROUNDING_M = 0.02
"""int8 kernels round differently from one processor to another."""


def expected(name):
    return json.loads((OLD / "expected" / f"{name}.json").read_text())


def json_of(*words):
    return json.loads(succeed(*words, "--json"))


def assert_same_positions(bundle, name, tmp_path):
    succeed("cirloc", "locate", bundle, RECORDING, "--out", tmp_path / "positions.csv")
    then = pd.read_csv(OLD / "expected" / f"{name}.csv")
    now = pd.read_csv(tmp_path / "positions.csv")[then.columns]
    pd.testing.assert_frame_equal(now, then, check_dtype=False, rtol=0.001, atol=ROUNDING_M)


@pytest.mark.parametrize("name", ["bundle", "survey-free-bundle"])
def test_a_bundle_keeps_its_ids_and_its_positions(name, tmp_path):
    bundle = Bundle.read(OLD / name)
    assert {"id": bundle.id, "encoder_id": bundle.encoder_id} == expected("ids")[name]
    assert_same_positions(OLD / name, name, tmp_path)


def test_a_site_file_keeps_its_meaning():
    written = tomllib.loads((OLD / "site.toml").read_text())
    site = Bundle.read(OLD / "site.toml").manifest.site
    assert site == Bundle.read(OLD / "bundle").manifest.site
    assert site.positions.tolist() == [each["position"] for each in written["receivers"]]
    assert [tag.name for tag in site.tags] == ["tag-1", "tag-2"]
    assert site.servers[0].map == "127.0.0.1:8071"


def test_a_recording_is_read_whole():
    with h5py.File(RECORDING) as file, Recording(RECORDING) as recording:
        ((_, measured),) = recording.chunks()
        for key in ("cir", "window_start", "heard"):
            assert np.array_equal(getattr(measured, key), file[key])
            assert np.array_equal(
                getattr(recording.reference.measurements, key), file["reference"][key]
            )
        for key in ("time_s", "tag", "position", "segment"):
            assert np.array_equal(getattr(recording.labels, key), file[key])
        assert [tag.id for tag in recording.site.reference_tags] == [501, 502]


def test_a_hall_file_simulates_the_same_site_and_track(tmp_path):
    succeed("cirloc", "simulate", OLD / "hall.toml", "--out", tmp_path / "new.h5")
    with Recording(RECORDING) as then, Recording(tmp_path / "new.h5") as now:
        for key in ("radio", "receivers", "reference_tags", "obstacles", "name"):
            assert getattr(now.site, key) == getattr(then.site, key)
        assert now.truth() == pytest.approx(then.truth())
        assert np.array_equal(now.labels.segment, then.labels.segment)


def test_captures_merge(tmp_path):
    words = ("merge", OLD / "site.toml", OLD / "captures", "--out", tmp_path / "merged.h5")
    now, then = json_of("cirloc", *words), expected("merge")
    for key in ("bursts", "reference_bursts", "heard_share"):
        assert now[key] == then[key]


def test_models_keep_their_scores():
    names = ("model", "own-encoder-model")
    scores = json_of("cirloc", "evaluate", *(OLD / name for name in names), RECORDING, *HOLDOUT)
    for name, now in zip(names, scores["methods"], strict=True):
        for key in ("bursts", "located", "mae_m", "ce95_m", "radius_m", "trained_on_bursts"):
            assert now[key] == pytest.approx(expected(name)[key], abs=0.001), key


def test_a_model_splits_around_its_old_encoders(tmp_path):
    new = tmp_path / "bundle"
    succeed("split-model", OLD / "model", "--out", new, "--encoders-from", OLD / "bundle")
    assert Bundle.read(new).encoder_id == expected("ids")["bundle"]["encoder_id"]
    assert_same_positions(new, "bundle", tmp_path)


@pytest.mark.parametrize("name", ["model", "own-encoder-model"])
def test_a_model_splits(name, tmp_path):
    succeed("split-model", OLD / name, "--out", tmp_path / "bundle")
    now = json_of("cirloc", "evaluate", tmp_path / "bundle", RECORDING, *HOLDOUT)
    assert now["located"] == 1
    assert now["mae_m"] == pytest.approx(expected(name)["mae_m"], abs=ROUNDING_M)


@pytest.mark.parametrize("head_only", [False, True], ids=["whole", "head only"])
def test_a_model_fine_tunes(head_only, tmp_path):
    tuned, bundle = tmp_path / "tuned", tmp_path / "bundle"
    options = ["--from", OLD / "model", "--steps", 40, *HOLDOUT] + ["--head-only"] * head_only
    succeed("cirloc", "train", RECORDING, "--out", tuned, *options)
    if head_only:
        succeed("split-model", tuned, "--out", bundle, "--encoders-from", OLD / "bundle")
        assert Bundle.read(bundle).encoder_id == expected("ids")["bundle"]["encoder_id"]
    now = json_of("cirloc", "evaluate", bundle if head_only else tuned, RECORDING, *HOLDOUT)
    assert now["located"] == 1
    assert now["mae_m"] < 2 * expected("model")["mae_m"]


def test_a_server_resumes_its_upgrade_and_its_drift_and_can_go_back(tmp_path):
    shutil.copytree(OLD / "state", tmp_path / "state")
    with LocalSite(OLD / "survey-free-bundle", tmp_path) as local:
        address = local.start_server("--state", tmp_path / "state").address
        now, then = json_of("cirloc", "status", address), expected("status")
        assert (now["bundle_id"], now["encoder_id"]) == (then["bundle_id"], then["encoder_id"])
        drift_ns = [receiver["drift_ns"] for receiver in now["receivers"]]
        assert drift_ns == pytest.approx([receiver["drift_ns"] for receiver in then["receivers"]])
        first_id = expected("ids")["survey-free-bundle"]["id"]
        assert f"to {first_id}" in succeed("cirloc", "rollback", address)


def test_a_server_appends_to_a_history_and_pandas_reads_all_of_it(tmp_path):
    history = shutil.copytree(OLD / "history", tmp_path / "history")
    with LocalSite(OLD / "bundle", tmp_path) as local:
        local.start("--history", history)
        to = [f"--to={name}={address}" for name, address in local.targets().items()]
        succeed("cirloc", "replay", RECORDING, *HOLDOUT, "--rate", 200, *to)
    table = pd.read_parquet(history)
    then = pd.read_csv(OLD / "expected" / "history.csv", parse_dates=["time"])
    old, new = table[: len(then)], table[len(then) :]
    pd.testing.assert_frame_equal(old[then.columns], then, check_dtype=False)
    assert len(new) == expected("model")["bursts"]
    assert new[then.columns].notna().all(axis=None)
    # pandas takes a folder's columns from its first file, and would hide any that were added.
    newest = max(history.glob("*.parquet"))
    assert set(pd.read_parquet(newest).columns) <= set(table.columns)
