"""A simulated site with free clocks, through the commands and through real processes."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest

from cirloc_deploy.rehearsal.free_replay import FreeFpgas, free_schedule
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_deploy.rehearsal.trial import Collector, run_trial
from cirloc_shared import metrics
from cirloc_shared.bundle import Bundle
from cirloc_shared.capture import CaptureWriter
from cirloc_shared.columns import Windows
from cirloc_shared.datagram import Codec
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Measurements, Recording
from cirloc_shared.site import Radio, ReferenceTag, Tag
from cirloc_training.evaluation.evaluate import evaluate
from cirloc_training.evaluation.metrics import score
from cirloc_training.free_clocks import open_recording
from cirloc_training.importers.csv_rows import import_csv
from cirloc_training.links.first_day import first_day
from cirloc_training.locate import Chain, locate
from cirloc_training.simulator import Scene, Simulator, Track, simulate
from cirloc_training.survey.labelling import Labelling
from cirloc_training.survey.merge import merge
from cirloc_training.survey.track_file import TrackFormat, read_track
from tests.support import PATIENT, assert_books_balance, succeed
from tests.surveys import UTC_S, write_track

UWB = Radio(998.4e6, 63.8976e9, 32, 40, 6489.6e6, 499.2e6, "free")
TRACK = Track("roam", bursts=900, tags=3, rate_hz=10, speed_m_per_s=1.5)
SCENE = Scene((20, 15, 5), UWB, receiver_count=6, obstacles=(), track=TRACK)
# One of the anchors also transmits.
ANCHOR = ReferenceTag(77, SCENE.site.receivers[0].position)
SCENE = replace(SCENE, reference_tags=(*SCENE.site.reference_tags, ANCHOR))


def made(folder, scene):
    """The bundle comes from another recording, in which every counter has another origin."""
    simulate(scene, folder / "traffic.h5", labelled=False)
    simulate(scene, folder / "walks.h5", seed=1)
    first_day(folder / "traffic.h5", folder / "bundle")
    return SimpleNamespace(bundle=folder / "bundle", walks=folder / "walks.h5")


def scored(bundle, path):
    chain = Chain(Bundle.read(bundle))
    with open_recording(path, chain.manifest) as recording:
        rows = np.flatnonzero(recording.labels.time_s > 1)
        return score(chain.over(recording, rows), recording.truth()[rows])


@pytest.fixture(scope="module")
def free(tmp_path_factory):
    return made(tmp_path_factory.mktemp("free"), SCENE)


def with_clocks(scene, clocks):
    return replace(scene, radio=replace(scene.radio, clocks=clocks))


def test_a_radio_with_coarse_ticks_loses_little_to_free_clocks(tmp_path):
    errors = {}
    for clocks in ("shared", "free"):
        site = made(tmp_path / clocks, with_clocks(Scene(receiver_count=8, track=TRACK), clocks))
        errors[clocks] = scored(site.bundle, site.walks)
    assert errors["free"].located > 0.99
    assert errors["free"].cep_m < 1.15 * errors["shared"].cep_m


def test_every_method_is_evaluated_on_one_clock(free):
    results = evaluate([free.bundle], free.walks, baselines=["lm"], skip_s=1, sample=200).results
    assert all(result.metrics.cep_m < 0.3 for result in results)
    assert results[0].metrics.located > 0.99
    assert results[0].metrics.radius_coverage > 0.9


def test_a_recording_without_beacons_or_of_other_clocks_is_refused(free, tmp_path):
    simulate(
        with_clocks(replace(SCENE, track=replace(TRACK, bursts=9)), "shared"),
        path := tmp_path / "a.h5",
    )
    with pytest.raises(CirlocError, match="its clocks are shared, not free"):
        locate(Bundle.read(free.bundle), path, tmp_path / "out.csv")
    with h5py.File(path, "r+") as file:
        del file.attrs["site"]
        file.attrs.update(clocks="free", counter_bits=40)
    with pytest.raises(CirlocError, match="free clocks need beacons"):
        first_day(path, tmp_path / "bundle")


def all_bursts(path):
    """Tags, times and raw windows, with the beacons', in the order of time."""
    with Recording(path) as recording:
        beacons, labels = recording.reference, recording.labels
        windows = Measurements.concatenate(
            [*(c for _, c in recording.chunks()), beacons.measurements]
        )
    time_s = np.append(labels.time_s, beacons.time_s)
    order = np.argsort(time_s)
    return np.append(labels.tag, beacons.tag)[order], time_s[order], windows[order]


def positions(bundle, path, folder):
    locate(Bundle.read(bundle), path, folder / "positions.csv", force=True)
    return pd.read_csv(folder / "positions.csv", index_col="burst")


def test_locate_gives_addresses_where_the_site_lists_some(free, tmp_path):
    bundle = Bundle.read(free.bundle)
    site = replace(bundle.manifest.site, tags=(Tag(1, "trolley", address="0x0001"),))
    locate(
        Bundle(replace(bundle.manifest, site=site), bundle.files), free.walks, tmp_path / "a.csv"
    )
    assert set(pd.read_csv(tmp_path / "a.csv").address) == {"0x0001", "0x0002", "0x0003"}


def test_an_import_keeps_every_beacon(free, tmp_path):
    tag, time_s, windows = all_bursts(free.walks)
    burst, receiver = np.nonzero(windows.heard & (time_s < 5)[:, None])
    names = [f"{part}{tap}" for tap in range(UWB.taps) for part in "iq"]
    table = pd.DataFrame(windows.cir[burst, receiver].reshape(len(burst), -1), columns=names)
    columns = {
        "tag": tag[burst],
        "time_s": time_s[burst],
        "window_start": windows.window_start[burst, receiver],
    }
    table.assign(burst=burst, receiver=receiver, **columns).to_csv(tmp_path / "a.csv", index=False)
    import_csv(tmp_path / "a.csv", tmp_path / "a.h5", SCENE.site)
    got, expected = (
        positions(free.bundle, path, tmp_path) for path in (tmp_path / "a.h5", free.walks)
    )
    assert got.x.notna().sum() > 100
    np.testing.assert_allclose(got[["x", "y"]], expected[["x", "y"]][: len(got)], atol=0.002)


def test_a_merge_joins_and_labels_free_captures(free, tmp_path):
    tag, time_s, windows = all_bursts(free.walks)
    random, codec = np.random.default_rng(0), Codec(UWB.taps)
    for receiver, name in enumerate(SCENE.site.names):
        writer, off_s = CaptureWriter(tmp_path / "captures", name), random.uniform(-0.005, 0.005)
        own = Windows(tag, windows.window_start[:, receiver], windows.cir[:, receiver])
        for row in np.flatnonzero(windows.heard[:, receiver]):
            late_s = time_s[row] + off_s + random.exponential(1e-3)
            datagrams = codec.pack(own[row : row + 1], row, int(own.window_start[row]))
            writer.append(datagrams, UTC_S * 10**9 + round(late_s * 1e9))
        writer.close()
    with Recording(free.walks) as recording:
        first = recording.labels.tag == 1
        track = recording.labels.time_s[first] + UTC_S + 3, recording.truth()[first]
    labelling = Labelling(read_track(write_track(tmp_path / "t.csv", *track), TrackFormat()))
    merged = merge(SCENE.site, [tmp_path / "captures"], tmp_path / "a.h5", 1, labelling)
    assert merged.bursts >= first.sum() - 3
    assert merged.reference_bursts == np.count_nonzero(tag > 3)
    assert merged.offset_s == pytest.approx(3, abs=0.05)
    assert (
        scored(free.bundle, tmp_path / "a.h5").cep_m < 1.3 * scored(free.bundle, free.walks).cep_m
    )


def test_live_positions_equal_those_of_locate(free, tmp_path):
    table = positions(free.bundle, free.walks, tmp_path)
    with LocalSite(free.bundle, tmp_path) as local, Recording(free.walks) as recording:
        client = local.start(*PATIENT)
        takes = free_schedule(recording, np.arange(len(recording)), seconds=6)
        fpgas, seen = FreeFpgas(local.site, local.targets()), []

        def watched():
            for take in takes:
                yield take[:-20]
                seen.append(client.status()[0])
                yield take[-20:]

        with closing(fpgas), Collector(client.subscribe(late=True)) as collector:
            outcome = run_trial(local.site, fpgas, watched(), collector)
        text = succeed("cirloc", "status", local.servers[0].address)
        assert_books_balance(client)
    expected = table.loc[outcome.row[outcome.burst]]
    assert len(expected) == len(set(outcome.burst)) >= len(outcome.row) - 30
    apart_m = np.linalg.norm(outcome.positions.position[:, :2] - expected[["x", "y"]], axis=1)
    # The server may have missed the first beacons, which the filter soon forgets.
    settled = expected.time_s > expected.time_s.min() + 1.5
    whole = (outcome.positions.used.sum(axis=1) == expected.receivers)[settled]
    # On a busy machine some bursts meet their deadline first, and so do some beacons.
    assert np.quantile(apart_m[settled][whole], 0.95 if whole.all() else 0.5) < 0.02

    rate_ppm = np.array([receiver.clock.rate_ppm for receiver in seen[-1].receivers])
    ahead_s = Simulator(SCENE, 1).clocks.ahead_s(np.arange(6), np.array([[5.0], [5.5]]))
    true_ppm = (ahead_s[1] - ahead_s[0]) * 2e6
    assert rate_ppm == pytest.approx(true_ppm - np.median(true_ppm), abs=0.1)
    assert all(0.02 < receiver.clock.sync_error_ns < 1 for receiver in seen[-1].receivers)
    assert 'receiver_clock_rate_ppm{receiver="5"}' in metrics.render(seen[-1])
    assert "sync ns" in text
