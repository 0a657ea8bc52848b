"""Questions to a history, against the same questions to pandas."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

from cirloc_central.history import queries, tables
from cirloc_central.history.folder import Folder
from cirloc_central.history.selection import Selection, parse_time
from cirloc_deploy.cli import main
from tests.outputs import UTC_NS, events, positions

OLD = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"
NAME = '=A1,"א"'


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Ten minutes of four tags, of which a tenth comes up to 90 s late."""
    path, rng = tmp_path_factory.mktemp("history"), np.random.default_rng(0)
    rows = positions(np.tile([1, 2, 3, 2**32 - 1], 600))
    rows = replace(rows, utc_ns=UTC_NS + rows.counter * 250_000_000)
    delay_ns = (rng.random(len(rows)) < 0.1) * rng.integers(90 * 10**9, size=len(rows))
    with closing(Folder(path, 10**6)) as folder:
        for part in np.array_split(np.argsort(rows.utc_ns + delay_ns), 30):
            folder.append("positions", tables.from_positions([rows[part]]))
        folder.append("events", tables.from_events(events([1, 2], "enter lost", "=a -")))
    assert len(list(path.glob("pos*"))) >= 3
    return path


@pytest.fixture
def export(tmp_path):
    site = (OLD / "site.toml").read_text() + f"[[tags]]\nid = 3\nname = '{NAME}'\n"
    (tmp_path / "site.toml").write_text(site)

    def run(history, out, *options):
        words = ["history", tmp_path / "site.toml", history, "--out", tmp_path / out, *options]
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)

    return run


@pytest.mark.parametrize("seed", range(6))
def test_paths_playback_and_heat_agree_with_pandas(history, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(queries, "BATCH_ROWS", rng.choice([1, 500, 10**6]))
    from_ns, to_ns = UTC_NS + (rng.integers(1000, size=2) + np.array([0, 1400])) * 250_000_000
    selection = Selection(int(from_ns), int(to_ns), (1, 2**32 - 1) if seed % 2 else ())
    frame = pd.read_parquet(history).sort_values("time")
    frame["ns"] = frame.time.astype("int64")
    frame = frame[(frame.ns >= from_ns) & (frame.ns < to_ns)]
    frame = frame[frame.tag.isin(selection.tags or frame.tag)]

    found = pa.concat_tables(queries.tracks(history, selection))
    assert found["x"].to_pylist() == frame.tracked_x.tolist()

    thin = queries.thinned(queries.tracks(history, selection), from_ns, 7 * 10**9)
    lasts = frame.groupby([frame.tag, (frame.ns - from_ns) // (7 * 10**9)]).tail(1)
    assert pa.concat_tables(thin)["x"].to_pylist() == lasts.tracked_x.tolist()

    *_, cells = queries.heat(queries.tracks(history, selection), 4.0, (2.0, 15.0))
    stays = frame[frame.duplicated("tag", keep="last") & frame.tracked_z.between(2, 15)]
    seconds = stays.groupby([stays.tracked_x // 4 * 4 + 2, stays.tracked_y // 4 * 4 + 2]).size()
    assert {(c["x"], c["y"]): c["seconds"] for c in cells.to_pylist()} == seconds.to_dict()


def test_the_span_is_that_of_the_rows(history, tmp_path):
    assert queries.span_ns(history) == (UTC_NS, UTC_NS + 2399 * 250_000_000)
    assert queries.span_ns(tmp_path) is None


def test_a_time_means_the_same_in_every_zone():
    texts = ["2027-01-15T08:00Z", "2027-01-15 09:00:00+01:00", "2027-01-15T09:00:00.000 01:00"]
    assert set(map(parse_time, texts)) == {1_800_000_000 * 10**9}


def test_csv_and_parquet_hold_the_same_rows_with_names(history, export, tmp_path):
    options = ("--tag", NAME, "--from", "2027-01-15T09:01+01:00", "--to", "2027-01-15T08:02Z")
    for out in ("a.csv", "a.parquet"):
        assert "60 positions" in export(history, out, *options).output
        assert not (tmp_path / out).stat().st_mode & 0o007
    text, exact = pd.read_csv(tmp_path / "a.csv"), pd.read_parquet(tmp_path / "a.parquet")
    assert list(text) == list(exact) == ["time", "tag", "name", "x", "y", "z", "radius_m"]
    assert (set(exact.name), set(text.name)) == ({NAME}, {f"'{NAME}"})
    assert text.time[0] == "2027-01-15T08:01:00.623456Z"
    assert np.allclose(text.x, exact.x, atol=1e-4)

    export(history, "events.csv", "--events", "--zone", "=a")
    (event,) = pd.read_csv(tmp_path / "events.csv").to_dict("records")
    assert (event["id"], event["event"], event["zone"]) == (UTC_NS + 2**60, "enter", "'=a")
    assert "0 positions" in export(history, "none.csv", "--tag", 99).output
    assert list(pd.read_csv(tmp_path / "none.csv")) == list(text)


def test_a_history_of_the_release_is_exported_whole(export, tmp_path):
    history = shutil.copytree(OLD / "history", tmp_path / "history")
    with closing(Folder(history, 10**9)) as folder:
        folder.append("positions", tables.from_positions([positions([3])]))
    export(history, "all.csv", "--all-columns")
    then = pd.read_csv(OLD / "expected" / "history.csv").sort_values("time")
    now = pd.read_csv(tmp_path / "all.csv")
    assert now.counter.tolist() == [*then.counter, 0]
    assert now.tracked_radius_m.notna().tolist() == [False] * len(then) + [True]


@pytest.mark.parametrize(
    ("out", "options", "problem"),
    [
        ("a.xlsx", [], "must end in"),
        ("a.csv", ["--from", "2027-01-15 08:00"], "no time zone"),
        ("a.csv", ["--to", "15/1/27"], "not a time"),
        ("a.csv", ["--from", "2027-01-15T09:00Z", "--to", "2027-01-15T08:00Z"], "before"),
        ("a.csv", ["--tag", "nobody"], "neither"),
        ("copy/a.parquet", [], "part of the history"),
        ("a.csv", [], "is damaged"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(
    history, export, tmp_path, out, options, problem
):
    copy = shutil.copytree(history, tmp_path / "copy")
    max(copy.glob("pos*")).write_bytes(b"PAR1")
    assert problem in export(copy, out, *options).stderr
    assert not (tmp_path / out).exists()
