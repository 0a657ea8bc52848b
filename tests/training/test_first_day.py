"""`cirloc survey-free` with the shipped model."""

import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest

from cirloc_deploy.summary import summarize
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.site import Radio, Tag
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.links.first_day import first_day
from cirloc_training.locate import Chain
from cirloc_training.simulator import Simulator
from cirloc_training.simulator.settings import Faults
from tests.plants import PLANT, scored, traffic, walks, with_track
from tests.support import DATA, refusal


def chain_for(scene, folder, **options):
    first_day(traffic(folder / "traffic.h5", scene), folder / "bundle", **options)
    return Chain(Bundle.read(folder / "bundle"))


def offset_errors_m(chain, scene):
    found_s = chain.manifest.calibration.offsets(chain.manifest.site)
    apart_m = (found_s - Simulator(scene).delay_s) * LIGHT_M_PER_S
    return np.abs(apart_m - np.median(apart_m))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-day")
    script = (
        "import sys; sys.modules['tensorflow'] = sys.modules['scipy'] = None; "
        "from cirloc_deploy.cli import main; main()"
    )
    words = ["survey-free", traffic(folder / "traffic.h5"), "--out", folder / "bundle"]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    walks(folder / "walks.h5")
    return folder


@pytest.fixture(scope="module")
def chain(folder):
    return Chain(Bundle.read(folder / "bundle"))


def test_ten_seconds_of_traffic_locate_other_tags_with_honest_radii(chain, folder):
    metrics = scored(chain, folder / "walks.h5")
    assert metrics.located >= 0.995
    assert metrics.mae_m < 0.6
    assert 0.92 <= metrics.radius_coverage <= 0.99
    assert metrics.confident_wrong <= 0.003
    assert metrics.z_mae_m < 0.35
    assert metrics.z_radius_coverage > 0.9


def test_three_receivers_give_a_position(chain, folder):
    with Recording(folder / "walks.h5") as recording:
        ((_, bursts),), truth = recording.chunks(), recording.truth()
    three = bursts.heard & np.isin(np.arange(12), (1, 5, 9))
    fixes = chain(bursts.only(three[bursts.heard]))[three.sum(axis=1) == 3]
    error_m = np.hypot(*(fixes.position - truth[three.sum(axis=1) == 3])[:, :2].T)
    assert fixes.located.mean() > 0.9
    assert np.mean(error_m[fixes.located] < fixes.radius_m[fixes.located]) > 0.85


def test_a_known_height_is_used_for_that_tag_alone(folder):
    bundle = Bundle.read(folder / "bundle")
    site = replace(bundle.manifest.site, tags=(Tag(0, height_m=1.75),), ceiling_m=1.9)
    chain = Chain(Bundle(replace(bundle.manifest, site=site), bundle.files))
    with Recording(folder / "walks.h5") as recording:
        ((_, bursts),) = recording.chunks()
    fixes = chain(bursts[:100], np.arange(100, dtype=np.uint32) % 2)
    assert (fixes.position[::2, 2] == 1.75).all() and not fixes.z_radius_m[::2].any()
    assert fixes.z_radius_m[1::2].all()
    assert 0 <= fixes.position[1::2, 2].min() < fixes.position[1::2, 2].max() <= 1.9


def test_ordinary_tags_alone_give_the_offsets(tmp_path):
    scene = replace(with_track(PLANT, bursts=3600), reference_tags=())
    assert np.median(offset_errors_m(chain_for(scene, tmp_path), scene)) < 0.3


def test_one_parked_tag_alone_is_refused(tmp_path):
    scene = replace(with_track(PLANT, tags=1, speed_m_per_s=0.001, bursts=200), reference_tags=())
    with pytest.raises(CirlocError, match="offsets in doubt"):
        chain_for(scene, tmp_path)


def test_a_blocked_reference_tag_moves_no_offset(chain, folder, tmp_path):
    path = traffic(tmp_path / "traffic.h5")
    with h5py.File(path, "r+") as file:
        reference = file["reference"]
        one = (reference["position"][:] == reference["position"][0]).all(axis=1)
        reference["window_start"][:] += 2 * one[:, None] * (np.arange(12) < 4)  # 5.9 m late
    first_day(path, tmp_path / "bundle")
    assert offset_errors_m(Chain(Bundle.read(tmp_path / "bundle")), PLANT).max() < 0.5


def test_an_added_receiver_works_at_once(chain, folder, tmp_path):
    before = chain_for(replace(PLANT, receivers=PLANT.receivers[1:]), tmp_path)
    earlier = Bundle.read(tmp_path / "bundle")
    first_day(folder / "traffic.h5", tmp_path / "more", earlier=earlier)
    after = Chain(Bundle.read(tmp_path / "more"))
    assert after.manifest.sha256 == before.manifest.sha256
    assert offset_errors_m(after, PLANT)[0] < 0.4
    assert scored(after, folder / "walks.h5").mae_m < scored(before, folder / "walks.h5").mae_m


@pytest.mark.parametrize(
    "faults",
    [{"dc_offset_db": 18}, {"tone_db": 15}, {"bits": 6}, {"late_share": 1.0}],
    ids=lambda faults: next(iter(faults)),
)
def test_a_receivers_faults_cost_little(chain, folder, tmp_path, faults):
    scene = replace(PLANT, faults=Faults(1.0, **faults))
    metrics = scored(chain_for(scene, tmp_path), walks(tmp_path / "walks.h5", scene))
    assert metrics.located >= 0.99
    assert metrics.mae_m < 1.7 * scored(chain, folder / "walks.h5").mae_m
    assert metrics.radius_coverage > 0.88


@pytest.mark.parametrize(
    ("radio", "median_m"),
    [
        (Radio(998.4e6, 63.8976e9, 64, 40, 6.5e9, 499.2e6), 0.15),
        (Radio(998.4e6, 63.8976e9, 8, 40, 6.5e9, 499.2e6), 0.25),
        (Radio(100e6, 100e6, 128, 64, 2.44e9, 20e6), 2.0),
    ],
    ids=["UWB", "8 taps", "20 MHz, oversampled"],
)
def test_one_model_serves_other_radios(tmp_path, radio, median_m):
    scene = replace(PLANT, radio=radio)
    metrics = scored(chain_for(scene, tmp_path), walks(tmp_path / "walks.h5", scene))
    assert metrics.located >= 0.98
    assert metrics.cep_m < median_m
    assert metrics.radius_coverage > 0.88


@pytest.mark.parametrize(
    ("name", "message"), [("heard", "no tag is heard by receiver 2"), ("cir", "no burst with")]
)
def test_a_recording_that_cannot_give_offsets_gets_one_message(tmp_path, name, message):
    with h5py.File(traffic(tmp_path / "traffic.h5"), "r+") as file:
        for group in (file, file["reference"]):
            group[name][:, 2 if name == "heard" else slice(None)] = 0
    said = refusal("cirloc", "survey-free", tmp_path / "traffic.h5", "--out", tmp_path / "b")
    assert message in said and len(said.splitlines()) == 1
    assert not (tmp_path / "b").exists()


def test_a_clipped_receiver_is_named(tmp_path, caplog):
    with h5py.File(path := traffic(tmp_path / "traffic.h5"), "r+") as file:
        for group in (file, file["reference"]):
            group["cir"][:, 2] = group["cir"][:, 2].clip(-100, 100)
    first_day(path, tmp_path / "bundle")
    assert "clipped at receiver 2; lower" in caplog.text
    shares = [row["clipped_share"] for row in summarize(path)["receivers"]]
    assert shares.pop(2) > 0.5
    assert max(shares) < 0.01


@pytest.mark.skipif(not DATA.exists(), reason="the reference data is absent")
def test_the_measured_links_range_errors_get_no_worse():
    from tests.benchmarks.measured_links import range_errors_m

    errors_m = range_errors_m(DATA / "warsaw" / "apartment.h5")
    assert errors_m["encoder and head"].mean() <= errors_m["first path"].mean()
