import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from cirloc_deploy.cli import main
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Measurements, Recording
from cirloc_shared.site import Radio, Receiver, ReferenceTag, Site
from cirloc_training.importers.csv_rows import import_csv
from cirloc_training.importers.fraunhofer import import_fraunhofer
from cirloc_training.simulator import Scene, Track, simulate
from tests.support import PATIENT, metrics, replay, succeed

DW1000 = Site(
    Radio(998.4e6, 63.8976e9, 8, 40),
    tuple(Receiver(name) for name in ("north", "east", "south")),
    (ReferenceTag(99, (1, 2, 3)),),
)


def whole(path):
    with Recording(path) as recording:
        parts = [chunk for _, chunk in recording.chunks()]
        return recording, Measurements.concatenate(parts)


def save(path, datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file[name] = values
    return path


def fraunhofer(order=slice(None), **changes):
    """Three bursts of anchors 2, 7 and 10. The second lacks anchor 7."""
    burst, anchor = np.array([[5, 5, 5, 6, 6, 7, 7, 7], [2, 7, 10, 2, 10, 2, 7, 10]])
    taps = np.outer(100 * burst + anchor, np.ones(16))
    datasets = {
        "A_ID": anchor[:, None].astype(float),
        "B_ID": burst,
        "TD": anchor * 1e-9,
        "TD_OFFSET": np.full(8, 3e-9),
        "CIR_r": taps,
        "CIR_i": -taps,
        "POS_x": burst * 100.0,
        "POS_y": burst * -100.0,
        "TIME_STAMP": 1.6e9 + burst / 4,
    } | changes
    return {name: values[order] for name, values in datasets.items() if values is not None}


@pytest.mark.parametrize(
    "datasets",
    [
        fraunhofer(),
        fraunhofer([7, 0, 3, 5, 1, 6, 4, 2]),
        fraunhofer(B_ID=np.array([0, 0, 0, 1, 1, 0, 0, 0])),
        fraunhofer(A_ID=np.array([2, 7, 10, 2, 10, 2, 7, 10], "S4")),
    ],
    ids=["plain", "shuffled", "ids that come round again", "numbers as text"],
)
def test_fraunhofer_rows_become_bursts(tmp_path, datasets):
    source, out = save(tmp_path / "in.h5", datasets), tmp_path / "out.h5"
    assert import_fraunhofer(source, out, 1e9, "cm", 1.5) == 3
    recording, bursts = whole(out)
    assert recording.site.names == ("2", "7", "10")
    assert recording.site.positions is None
    assert bursts.heard.tolist() == [[True] * 3, [True, False, True], [True] * 3]
    assert bursts.cir[:, :, 4, 1].tolist() == [
        [-502, -507, -510],
        [-602, 0, -610],
        [-702, -707, -710],
    ]
    start_s = bursts.window_start[0] / recording.site.radio.tick_rate_hz
    np.testing.assert_allclose(start_s, [-1e-9, 4e-9, 7e-9], atol=1e-11)
    assert recording.truth().tolist() == [[5, -5, 1.5], [6, -6, 1.5], [7, -7, 1.5]]
    assert recording.labels.time_s.tolist() == [0, 0.25, 0.5]


@pytest.mark.parametrize("kind", ["S8", h5py.string_dtype()])
def test_fraunhofer_anchors_may_have_names(tmp_path, kind):
    names = np.array([[f"AN{letter} "] for letter in "CABCBCAB"], kind)
    import_fraunhofer(
        save(tmp_path / "in.h5", fraunhofer(A_ID=names)), tmp_path / "out.h5", 1e9, "m"
    )
    recording, bursts = whole(tmp_path / "out.h5")
    assert recording.site.names == ("ANA", "ANB", "ANC")
    assert bursts.cir[0, :, 0, 0].tolist() == [507, 510, 502]


@pytest.mark.parametrize(
    ("changes", "unit", "message"),
    [
        ({}, None, "give --position-unit"),
        ({"TD_OFFSET": None}, "m", "no dataset TD_OFFSET"),
        ({"TD": np.arange(8.0)}, "m", "check the unit of the times"),
        ({"TD": np.zeros(7)}, "m", r"TD: has shape \[7\]"),
        ({"POS_x": np.where(np.arange(8) == 4, np.nan, 0)}, "m", "row 4: POS_X is NaN"),
        ({"CIR_i": np.full((8, 16), np.inf)}, "m", "row 0: CIR_R or CIR_I holds NaN"),
        ({"B_ID": np.zeros(8)}, "m", "burst 0 has receiver '2' more than once"),
        ({"B_ID": np.arange(8)}, "m", "8 rows form 8 bursts"),
    ],
)
def test_a_bad_fraunhofer_file_is_refused(tmp_path, changes, unit, message):
    source = save(tmp_path / "in.h5", fraunhofer(**changes))
    with pytest.raises(CirlocError, match=message):
        import_fraunhofer(source, tmp_path / "out.h5", 1e9, unit)
    assert list(tmp_path.iterdir()) == [source]


def dw1000_csv(tmp_path, old="", new=""):
    header = "burst,tag,receiver,time_s,rx_stamp,fp_index_raw,first_tap,x,y,z"
    rows = [
        f"1,4,south,10.5,{2**40 - 1},47690,742,100,200,50",
        "1,99,east,10.6,5000,47680,742,,,",
        "1,4,north,10.5,100,47700,742,100,200,50",  # the counter wraps within this window
        "1,99,north,10.6,5100,47680,742,,,",
        "1,4,EAST,10.5,900,47680,743,100,200,50",
    ]
    lines = [header + "".join(f",I{tap},Q{tap}" for tap in range(8))]
    lines += [row + "".join(f",{i},{-tap}" for tap in range(8)) for i, row in enumerate(rows)]
    (tmp_path / "in.csv").write_text("\n".join(lines).replace(old, new))
    return tmp_path / "in.csv"


def test_dw1000_stamps_become_window_starts(tmp_path):
    assert import_csv(dw1000_csv(tmp_path), tmp_path / "out.h5", DW1000, "cm") == 1
    recording, bursts = whole(tmp_path / "out.h5")
    assert bursts.window_start.tolist() == [[2**40 - 112, 772, 2**40 - 203]]
    assert bursts.cir.dtype == np.int16
    assert bursts.cir[0, :, 3].tolist() == [[2, -3], [4, -3], [0, -3]]
    assert (recording.labels.tag.tolist(), recording.truth().tolist()) == ([4], [[1, 2, 0.5]])
    assert recording.reference.position.tolist() == [[1, 2, 3]]
    assert recording.reference.measurements.heard.tolist() == [[True, True, False]]


def test_reference_tags_alone_make_an_unlabelled_recording(tmp_path):
    site = replace(DW1000, reference_tags=(*DW1000.reference_tags, ReferenceTag(4, (0, 0, 0))))
    assert import_csv(dw1000_csv(tmp_path), tmp_path / "out.h5", site, "m") == 2
    recording, _ = whole(tmp_path / "out.h5")
    assert recording.labels.position is None
    assert recording.reference.position.tolist() == [[0, 0, 0], [1, 2, 3]]


def test_window_starts_and_fractional_taps_are_kept_exactly(tmp_path):
    header = "burst;receiver;time_s;window_start;segment" + "".join(f";i{t};q{t}" for t in range(8))
    rows = [f"0;{name};0;{2**62 + i};3" + ";0,25" * 16 for i, name in enumerate(DW1000.names)]
    (tmp_path / "in.csv").write_text("\n".join([header, *rows]))
    import_csv(tmp_path / "in.csv", tmp_path / "out.h5", DW1000)
    recording, bursts = whole(tmp_path / "out.h5")
    assert bursts.window_start.tolist() == [[2**62, 2**62 + 1, 2**62 + 2]]
    assert (bursts.cir == 0.25).all()
    assert (recording.labels.position, recording.labels.segment.tolist()) == (None, [3])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("47700", "745", "row 4, column 'fp_index_raw': '745' lies outside the window"),
        (str(2**40 - 1), "1.09951E+12", "row 2, column 'rx_stamp'"),
        ("south", "west", "row 2, column 'receiver': 'west' is none of"),
        ("south", "east", "row 2: burst 1 has receiver 'east' more than once"),
        (",900,", ",90000000,", "share a clock"),
        ("743,100", "743,", "row 6, column 'x'"),
        ("first_tap", "tap", "needs the column window_start"),
        ("Q7", "Q8", "has no column 'q7'"),
    ],
)
def test_a_bad_csv_file_is_refused(tmp_path, old, new, message):
    source = dw1000_csv(tmp_path, old, new)
    with pytest.raises(CirlocError, match=message):
        import_csv(source, tmp_path / "out.h5", DW1000, "m")
    assert list(tmp_path.iterdir()) == [source]


def test_dw1000_stamps_need_that_radio(tmp_path):
    site = replace(DW1000, radio=Radio(1e9, 64e9, 8))
    with pytest.raises(CirlocError, match=r"sample_rate_hz = 998\.4e6"):
        import_csv(dw1000_csv(tmp_path), tmp_path / "out.h5", site, "m")


def cirloc(*words):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == 0, result.output
    return result.stdout


def test_fraunhofer_files_go_from_import_to_live_positions(tmp_path):
    area = ((18, 10), (21, 13))
    tracks = {
        "train": Track(bursts=3000, area=area, segments=13),
        "test": Track("wander", area, bursts=300),
    }
    for seed, (name, track) in enumerate(tracks.items()):
        simulate(Scene(receiver_count=6, track=track), tmp_path / f"{name}-simulated.h5", seed)
        recording, bursts = whole(tmp_path / f"{name}-simulated.h5")
        burst, anchor = np.nonzero(bursts.heard)
        ticks = bursts.window_start[burst, anchor] - bursts.window_start.max(axis=1)[burst]
        radio, cir = recording.site.radio, bursts.cir[burst, anchor] * 1e-5
        datasets = {
            "A_ID": anchor + 1,
            "B_ID": burst,
            "TD": ticks / radio.tick_rate_hz + 5e-8,
            "TD_OFFSET": np.full(len(burst), 5e-8),
            "CIR_R": cir[..., 0],
            "CIR_I": cir[..., 1],
            "POS_X": recording.truth()[burst, 0],
            "POS_Y": recording.truth()[burst, 1],
            "TIME_STAMP": recording.labels.time_s[burst],
        }
        options = ("--sample-rate-hz", radio.sample_rate_hz, "--position-unit", "m")
        source = save(tmp_path / f"{name}-fraunhofer.h5", datasets)
        cirloc("import", "fraunhofer", source, "--out", tmp_path / f"{name}.h5", *options)
    model, bundle, test = (tmp_path / name for name in ("model", "bundle", "test.h5"))
    succeed("cirloc", "train", tmp_path / "train.h5", "--out", model, "--steps", 400)
    succeed("split-model", model, "--out", bundle)
    offline = json.loads(cirloc("evaluate", bundle, test, "--json"))
    assert offline["mae_m"] < 0.5  # always answering the centre would give about 1.1 m
    with LocalSite(bundle, tmp_path) as local:
        outcome, truth = replay(local, local.start(*PATIENT), test, holdout=None)
    assert len(outcome.positions) >= 0.97 * 300
    assert metrics(outcome, truth).mae_m == pytest.approx(offline["mae_m"], abs=0.02)
