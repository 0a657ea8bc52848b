"""Sites in which each burst reaches few of the receivers."""

from contextlib import closing
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest

from cirloc_deploy.rehearsal.replay import REFERENCE_HZ, Fpgas, schedule
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.datagram import Codec
from cirloc_shared.measurements import Measurements
from cirloc_shared.recording import Recording, write_recording
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.calibration import calibrate
from cirloc_training.evaluation.evaluate import evaluate
from cirloc_training.links.first_day import first_day
from cirloc_training.locate import Chain
from cirloc_training.ranges import Ranges
from cirloc_training.simulator import Simulator, grid_plant
from cirloc_training.simulator.scene import site_toml
from cirloc_training.survey.merge import merge
from tests.support import succeed
from tests.surveys import write_captures

SCENE = grid_plant(100, 3000, 300)
SITE = SCENE.site
DELAY_M = 1.5 * np.linalg.norm(SITE.positions, axis=1)
"""Cables run to one corner, so that the offsets of far receivers differ by 250 m."""


def recorded(path, scene, seed):
    simulator = Simulator(scene, seed)
    simulator.delay_s = DELAY_M / LIGHT_M_PER_S
    write_recording(path, scene.site, simulator.chunks(), simulator.reference())
    return path


def all_bursts(path):
    with Recording(path) as recording:
        return Measurements.concatenate([each for _, each in recording.chunks()]), recording.labels


def assert_same_links(got, expected):
    for name in ("link_count", "receiver", "windows"):
        np.testing.assert_array_equal(getattr(got, name), getattr(expected, name))


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    """With only three reference tags, of which no receiver hears two."""
    scene = replace(SCENE, reference_tags=SCENE.reference_tags[::12])
    return recorded(tmp_path_factory.mktemp("large") / "traffic.h5", scene, 0)


@pytest.fixture(scope="module")
def walks(traffic):
    scene = replace(SCENE, track=replace(SCENE.track, bursts=600))
    return recorded(traffic.with_name("walks.h5"), scene, 1)


@pytest.mark.parametrize("seed", range(3))
def test_receivers_terms_are_found_from_end_to_end_of_a_long_row(seed):
    random = np.random.default_rng(seed)
    receiver = (random.integers(195, size=(4000, 1)) + np.arange(6)).astype(np.int16)
    term_m = 5.0 * np.arange(200) + random.uniform(0, 30, 200)
    range_m = term_m[receiver] + random.normal(0, 1000, (4000, 1))
    range_m += random.normal(0, 0.01, receiver.shape) + 500 * (random.random(receiver.shape) < 0.01)
    found_m = Ranges(201, receiver, range_m).receiver_effects()
    assert np.isnan(found_m[200])
    assert np.ptp(found_m[5:195] - term_m[5:195]) < 0.5


def test_the_first_day_and_the_baselines_locate_other_walks(traffic, walks, tmp_path):
    first_day(traffic, tmp_path / "bundle")
    shipped, classical, *_ = evaluate([tmp_path / "bundle"], walks, baselines=["lm"]).results
    assert shipped.metrics.located > 0.99
    assert shipped.metrics.mae_m < 0.3
    assert shipped.metrics.radius_coverage > 0.9
    assert np.nanmedian(classical.errors_m) < 2

    # Receivers that share a file are encoded together, each with its own radio.
    bundle, bursts = Bundle.read(tmp_path / "bundle"), all_bursts(walks)[0]
    manifest, random = bundle.manifest, np.random.default_rng(0)
    entries = {n: replace(e, radio=tuple(random.random(8))) for n, e in manifest.encoders.items()}
    manifest = replace(manifest, encoders=entries, test=type(manifest.test)())
    chain = Chain(Bundle(manifest, bundle.files))
    encoded = chain.encode(bursts)
    for receiver in (0, 57):
        prepared, latents = chain.encoders[receiver].encode(
            bursts.windows[bursts.receiver == receiver]
        )
        got = encoded.latents[encoded.heard & (encoded.receiver == receiver)]
        np.testing.assert_allclose(got, latents[prepared.usable], atol=1)


def test_a_survey_ties_together_reference_tags_that_are_far_apart(traffic):
    with Recording(traffic) as recording:
        apart_m = calibrate([recording]).offsets(SITE) * LIGHT_M_PER_S - DELAY_M
    assert np.quantile(np.abs(apart_m - np.median(apart_m)), 0.9) < 1


def test_an_import_keeps_the_heard_links(walks, tmp_path):
    bursts, labels = all_bursts(walks)
    names = [f"{part}{tap}" for tap in range(SITE.radio.taps) for part in "iq"]
    table = pd.DataFrame(bursts.windows.reshape(len(bursts.burst), -1), columns=names)
    own = {"burst": bursts.burst, "receiver": bursts.receiver, "window_start": bursts.start}
    table = pd.concat([pd.DataFrame(own | {"time_s": labels.time_s[bursts.burst]}), table], axis=1)
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False)
    (site := tmp_path / "site.toml").write_text(site_toml(SITE))
    out = tmp_path / "imported.h5"
    succeed("cirloc", "import", "csv", tmp_path / "log.csv", "--site", site, "--out", out)
    assert_same_links(all_bursts(out)[0], bursts)
    with h5py.File(out) as file:
        assert len(file["cir"]) == len(table)


def test_a_merge_keeps_the_heard_links(walks, tmp_path):
    bursts, labels = all_bursts(walks)
    write_captures(tmp_path / "captures", SITE, labels.tag, labels.time_s, bursts)
    merge(SITE, [tmp_path / "captures"], tmp_path / "merged.h5")
    assert_same_links(all_bursts(tmp_path / "merged.h5")[0], bursts)


def test_a_replay_sends_each_window_to_its_receiver(walks):
    class Kept(Fpgas):
        def transmit(self, receiver, datagrams):
            sent[receiver] += datagrams

    bursts, sent = all_bursts(walks)[0], {0: [], 57: []}
    nowhere = {str(receiver): Address("127.0.0.1", 1) for receiver in sent}
    with Recording(walks) as recording, closing(Kept(SITE, nowhere)) as fpgas:
        assert fpgas.play(schedule(recording, np.arange(len(recording)))) == len(bursts)
        slow = list(schedule(recording, np.arange(len(recording)), rate_hz=100))
    for receiver, datagrams in sent.items():
        windows = Codec(SITE.radio.taps).parse(datagrams).windows
        moving = windows[windows.tag <= SCENE.track.tags]
        np.testing.assert_array_equal(moving.cir, bursts.windows[bursts.receiver == receiver])
    assert len(slow) > 2
    due_s = np.concatenate([take.due_s[take.tag == SITE.reference_tags[7].id] for take in slow])
    assert np.diff(due_s) == pytest.approx(np.full(6 * int(REFERENCE_HZ) - 1, 1 / REFERENCE_HZ))
