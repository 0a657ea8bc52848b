import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from cirloc_deploy.cli import main
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Measurements, Recording
from cirloc_shared.site import Radio, Receiver, Tag
from cirloc_shared.tag_addresses import tag_id
from cirloc_training.calibration import calibrate, ranges_m
from cirloc_training.ranges import Ranges
from cirloc_training.simulator import Scene, Simulator
from cirloc_training.simulator.scene import site_toml
from cirloc_training.survey.alignment import fit_clock
from cirloc_training.survey.arrivals import Arrivals
from cirloc_training.survey.contradictions import Comparison
from cirloc_training.survey.dropouts import without_dropouts
from cirloc_training.survey.labelling import Labelling, label
from cirloc_training.survey.merge import merge
from cirloc_training.survey.track import Track
from cirloc_training.survey.track_file import TrackFormat, read_track
from tests.support import DATA
from tests.surveys import UTC_S, changed, write_captures, write_track

# The counter wraps every 10.5 s.
SCENE = Scene(radio=Radio(101.875e6, 101.875e6, 60, 30, bandwidth_hz=80e6))
SITE = SCENE.site
SECONDS = 120
TRACK_S = np.arange(-2, SECONDS + 2, 1 / 30)


def walk(time_s):
    """To and fro at about a metre a second."""
    x, y = 20 + 5 * np.sin(time_s / 4), 12 + 5 * np.sin(time_s / 9)
    return np.column_stack([x, y, np.full_like(x, 1.5)])


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder, simulator = tmp_path_factory.mktemp("survey"), Simulator(SCENE)
    walked_s, stood_s = np.arange(0, SECONDS, 0.08), np.arange(0.001, SECONDS, 0.4)
    references = [SITE.reference_tags[i % 3] for i in range(len(stood_s))]
    parts = [
        simulator.measure(walk(walked_s), walked_s),
        simulator.measure(np.array([each.position for each in references]), stood_s, 0.1),
        simulator.measure(walk(stood_s + 30), stood_s + 0.001),
    ]
    time_s = np.concatenate([walked_s, stood_s, stood_s + 0.001])
    tag = np.uint32([1] * len(walked_s) + [each.id for each in references] + [2] * len(stood_s))
    order = np.argsort(time_s)
    bursts = (tag[order], time_s[order], Measurements.concatenate(parts)[order])
    write_captures(folder / "captures", SITE, *bursts)
    (folder / "site.toml").write_text(site_toml(SITE))
    return SimpleNamespace(
        folder=folder, paths=[folder / "captures"], bursts=bursts, walked=parts[0], sim=simulator
    )


def label_errors_m(path, survey):
    """Bursts are told apart by their noise, so this does not lean on the merge's own times."""
    known = {cir.tobytes(): i for i, cir in enumerate(survey.walked.cir)}
    with Recording(path) as recording:
        rows = [known[cir.tobytes()] for _, chunk in recording.chunks() for cir in chunk.cir]
        return np.linalg.norm(recording.truth() - walk(np.array(rows) * 0.08), axis=1)


def test_a_track_with_its_own_clock_frame_and_a_gap(survey, tmp_path):
    x, y, z = (walk(TRACK_S) - [10, 5, 0]).T * 1000
    seen = (TRACK_S < 20) | (TRACK_S > 24)
    rows = (TRACK_S[seen] + 4321.137) * 1000, np.column_stack([y, z, x])[seen]
    track = write_track(tmp_path / "track.csv", *rows, "Stamp,A,Up,B")
    options = "--tag tag-1 --columns stamp,a,-b,up --time-unit ms --scale 0.001 --rotate-deg 90"
    out = tmp_path / "survey.h5"
    paths = [survey.folder / "site.toml", *survey.paths, "--track", track, "--out", out]
    command = ["merge", *map(str, paths), *options.split(), "--shift", "10,5,0", "--json"]
    done = CliRunner().invoke(main, command)
    assert done.exit_code == 0, done.output
    merged = json.loads(done.stdout)
    assert merged["offset_s"] == pytest.approx(4321.137 - UTC_S, abs=0.06)
    assert merged["unlabelled_bursts"] == pytest.approx(50, abs=3)
    assert merged["bursts"] + merged["unlabelled_bursts"] == 1500
    assert label_errors_m(out, survey).mean() < 0.05
    with Recording(out) as recording:
        assert (np.diff(recording.labels.time_s) > 0).all()
        assert np.unique(recording.labels.segment).tolist() == list(range(12))
        assert len(recording.reference.position) == 300
        found_s = calibrate([recording]).offsets(SITE)
    assert np.ptp(found_s - survey.sim.delay_s) < 1e-9
    words = "".join(ElementTree.parse(tmp_path / "survey.svg").getroot().itertext())
    assert f"{merged['bursts']:,} labelled bursts" in words
    assert "--force" in CliRunner().invoke(main, command).output


def test_a_time_window_takes_just_its_bursts(survey, tmp_path):
    def merged(start, end):
        paths = map(str, [survey.folder / "site.toml", *survey.paths, "--out", tmp_path / "a.h5"])
        window = ["--from", f"2027-01-15T{start}", "--to", f"2027-01-15T{end}"]
        return CliRunner().invoke(main, ["merge", *paths, "--tag=1", "--json", *window])

    assert "they begin at 2027-01-15 08:00:0" in merged("09:00Z", "10:00Z").output
    assert "no time zone" in merged("08:00", "09:00").output
    assert "must be before" in merged("09:00Z", "08:00Z").output
    assert json.loads(merged("09:00:40+01:00", "08:01Z").stdout)["bursts"] == 250


def astray_for_a_while(position):
    return position + np.outer(np.interp(TRACK_S, [19, 22, 27, 30], [0, 1, 1, 0]), [4, 0, 0])


@pytest.mark.parametrize(
    ("change", "tag", "message"),
    [
        (lambda p: p + np.array([1.5, 0, 0]), 1, r"contradicts.*x -1\.[3-6]"),
        (lambda p: p[:, [1, 0, 2]], 1, "contradicts"),
        (lambda p: p / 0.3048, 1, "contradicts"),
        (astray_for_a_while, 1, r"between its times (19|2\d)\.\d s and [23]\d\.\d s"),
        (lambda p: p * [1, 1, 0], 1, r"about z \+.*--height"),
        (lambda p: p * 1000, 1, "far outside the site.*--scale"),
        (lambda p: p * 0, 1, "only at rest"),
        (lambda p: p, 9, "no window of tag 9; their tags are: 1, 2"),
    ],
)
def test_a_contradicting_track_is_refused(survey, tmp_path, change, tag, message):
    labelling = Labelling(Track(TRACK_S, change(walk(TRACK_S)), 0.1), offset_s=-UTC_S)
    with pytest.raises(CirlocError, match=message):
        merge(SITE, survey.paths, tmp_path / "out.h5", tag, labelling, tmp_path / "plot.svg")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("factor", "message"), [(1000, "crawls"), (0.001, "races")])
def test_a_wrong_unit_of_time_is_named(survey, tmp_path, factor, message):
    labelling = Labelling(Track(TRACK_S * factor, walk(TRACK_S), 0.1 * factor))
    with pytest.raises(CirlocError, match=f"{message}.*--time-unit"):
        merge(SITE, survey.paths, tmp_path / "out.h5", 1, labelling)


@pytest.mark.parametrize("ending", ["frozen", "in another frame"])
def test_dropouts_become_no_labels(survey, tmp_path, caplog, ending):
    def during(start_s, end_s):
        return (start_s <= TRACK_S) & (end_s > TRACK_S)

    position = walk(TRACK_S)
    position[during(10, 12)] = 0
    position[during(20, 20.1)] = 4e27
    position[during(30, 34)] += [0, 3, 0]
    position[during(48, 51)] = walk(np.array([48]))
    end = during(105, 200)
    position[end] = position[end][0] if ending == "frozen" else position[end] + [2, 0, 0]
    merged = merge(
        SITE, survey.paths, tmp_path / "out.h5", 1, Labelling(Track(TRACK_S, position, 0.1))
    )
    assert label_errors_m(tmp_path / "out.h5", survey).max() < 0.15
    assert merged.unlabelled_bursts == pytest.approx((2 + 0.1 + 4 + 3 + 15) / 0.08, abs=10)
    assert caplog.text.count("left out") >= 5


@pytest.mark.parametrize("seed", range(8))
def test_only_dropouts_are_left_out_at_any_rate_and_jitter(seed):
    random = np.random.default_rng(seed)
    time_s = np.arange(0, 100, 1 / (1, 5, 30, 120)[seed % 4])
    position = walk(stop_and_go(time_s)) + random.normal(0, 0.03 * (seed // 4), (len(time_s), 3))
    assert without_dropouts(Track(time_s, position, 2), SITE.positions).known.all()
    lost = np.convolve(random.random(len(time_s)) < 0.02, np.ones(3), "same") > 0
    position[lost] = 0
    found = ~without_dropouts(Track(time_s, position, 2), SITE.positions).known
    assert found[lost].all()
    assert found[~lost].mean() < 0.1


def test_a_logger_may_be_faster_than_its_tracker():
    time_s = np.arange(2000) / 100
    logged = walk(2 * time_s[::25].repeat(25))
    track = without_dropouts(Track(time_s, logged, 0.1), SITE.positions)
    assert np.abs(track.position - walk(2 * time_s))[:-25].max() < 0.02


@pytest.mark.skipif(not DATA.exists(), reason="the reference data is absent")
def test_reference_tags_among_echoes_refuse_no_right_track():
    with Recording(DATA / "plant" / "survey.h5") as recording:
        track = Track(recording.labels.time_s, recording.truth(), 1.0)
        rows, _, _ = label(recording, 0.0, Labelling(track, keep_offset=True))
        assert len(rows) > 0.99 * len(recording)


@pytest.mark.parametrize("up_m", [-1.5, 1.5])
def test_a_wrong_height_is_refused(up_m):
    range_m = ranges_m(walk(TRACK_S), SITE.positions)
    range_m += np.random.default_rng(0).normal(0, 0.1, range_m.shape)
    arrivals = Arrivals(TRACK_S, Ranges.from_dense(range_m), SITE.positions)[5:-5:10]
    track = Track(TRACK_S, walk(TRACK_S) - [0, 0, up_m], 0.1)
    with pytest.raises(CirlocError, match=re.escape(f"about z {up_m:+.1f} m")):
        Comparison.of(arrivals, track, 0.1).check(0.5)


def stop_and_go(time_s):
    """The time that was spent walking, 2 s of every 10."""
    return 2 * (time_s // 10) + np.minimum(time_s % 10, 2)


def test_a_tag_may_rest(survey, tmp_path, caplog):
    tag, time_s, measured = survey.bursts
    own = survey.sim.measure(walk(stop_and_go(time_s[tag == 1])), time_s[tag == 1])
    order = np.argsort(np.argsort(tag != 1, kind="stable"))
    bursts = Measurements.concatenate([own, measured[tag != 1]])[order]
    write_captures(tmp_path / "captures", SITE, tag, time_s, bursts)
    labelling = Labelling(Track(TRACK_S, walk(stop_and_go(TRACK_S)), 0.1))
    assert merge(SITE, [tmp_path / "captures"], tmp_path / "out.h5", 1, labelling).bursts == 1500
    with Recording(tmp_path / "out.h5") as recording:
        error_m = np.linalg.norm(recording.truth() - walk(stop_and_go(time_s[tag == 1])), axis=1)
    assert error_m.mean() < 0.1
    assert error_m.max() < 0.5
    assert "left out" not in caplog.text


def test_tags_are_named_by_their_addresses_where_the_site_lists_some(survey, tmp_path):
    listed = Tag(tag_id(address := "04:02:C1:86:CF:B2:04:92"), "trolley", address=address)
    with pytest.raises(CirlocError, match=f"tag {address}; their tags are: 0x0001, 0x0002"):
        merge(replace(SITE, tags=(listed,)), survey.paths, tmp_path / "out.h5", listed.id)


def test_without_receiver_positions(survey, tmp_path):
    site = replace(SITE, receivers=tuple(map(Receiver, SITE.names)))
    labelling = Labelling(Track(TRACK_S + UTC_S + 0.3, walk(TRACK_S), 0.1))
    merge(site, survey.paths, tmp_path / "out.h5", 1, labelling)
    assert label_errors_m(tmp_path / "out.h5", survey).mean() < 0.1


def test_wrong_host_clocks_a_restart_a_copy_and_a_cut_file(survey, tmp_path, caplog):
    tag, time_s, measured = survey.bursts
    folder, half = tmp_path / "captures", time_s < 30
    for rows in (half, ~half):
        write_captures(folder, SITE, tag[rows], time_s[rows], measured[rows], {0: 3.0, 5: -0.7})
    first = min(folder.iterdir())
    shutil.copy(first, folder / "copy.cirlog")
    first.write_bytes(first.read_bytes()[:-10])
    merged = merge(SITE, [folder, first], tmp_path / "out.h5")
    assert "'0' is +3.0 s off" in caplog.text
    with Recording(tmp_path / "out.h5") as recording:
        assert recording.labels.position is None
        assert np.array_equal(recording.labels.tag, tag)
        assert np.abs(recording.labels.time_s - time_s).max() < 0.005
        got = Measurements.concatenate([chunk for _, chunk in recording.chunks()])
    assert np.array_equal(got.cir, measured.cir)
    assert not ((got.window_start - measured.window_start)[got.heard] % 2**30).any()
    assert merged.heard_share["0"] == measured.heard[:, 0].mean()


def test_a_reset_of_the_radio_clock_mislabels_nothing(survey, tmp_path):
    tag, time_s, measured = survey.bursts
    start = measured.window_start - (time_s[:, None] > 33.3) * 300_000_000
    write_captures(tmp_path / "captures", SITE, tag, time_s, changed(measured, window_start=start))
    labelling = Labelling(Track(TRACK_S, walk(TRACK_S), 0.1), -UTC_S, keep_offset=True)
    merged = merge(SITE, [tmp_path / "captures"], tmp_path / "out.h5", 1, labelling)
    assert merged.bursts > 1400
    assert label_errors_m(tmp_path / "out.h5", survey).max() < 0.01


def test_an_hour_shows_the_drift_of_the_tracks_clock():
    utc_s, track_s = np.arange(0, 3600, 2.0), np.arange(-5, 3605, 0.1)
    range_m = ranges_m(walk(utc_s), SITE.positions)
    range_m += np.random.default_rng(0).normal(0, 0.1, range_m.shape)
    track = Track(track_s * (1 + 80e-6), walk(track_s), 0.2)
    clock = fit_clock(Arrivals(utc_s, Ranges.from_dense(range_m), SITE.positions), track, 0.0, 0.2)
    assert np.abs(clock(utc_s) - utc_s * (1 + 80e-6)).max() < 0.02


def test_tracks_as_people_save_them(tmp_path):
    path = tmp_path / "track.csv"
    path.write_text(
        "Export\nTime;X (m);Y (m);Segment\n2027-01-15T09:00:00.2+01:00;3,0;1;7\n"
        "2027-01-15T08:00:00Z;1,0;1;4\n2027-01-15T08:00:00.1Z;2,0;1;4\n"
        "2027-01-15T08:00:00.3Z;;;7\n2027-01-15T08:00:00.4Z;5,0;1;7\n"
    )
    with pytest.raises(CirlocError, match="--height"):
        read_track(path, TrackFormat())
    track = read_track(path, TrackFormat(height_m=1.2))
    found = track.at(UTC_S + np.array([-0.01, 0.15, 0.25, 0.35, 0.5]))
    assert found[1] == pytest.approx([2.5, 1, 1.2], abs=1e-4)
    assert np.isnan(found[[0, 2, 3, 4]]).all()
    assert track.segments(UTC_S + np.array([0.05, 0.21])).tolist() == [4, 7]
    path.write_text("t,x,y,z\n1,0,0,0\n1,2,0,0\n2,0,0,0\n")
    with pytest.raises(CirlocError, match="two places at the time 1"):
        read_track(path, TrackFormat())
