import h5py
import numpy as np
import pandas as pd
import pytest

from cirloc_shared.errors import CirlocError
from cirloc_shared.tag_addresses import tag_id
from cirloc_training.importers.listener_logs import import_listener
from cirloc_training.links.first_day import first_day
from cirloc_training.simulator.scene import site_toml
from tests import boards
from tests.boards import BOOT, SITE, TROLLEY, TWINS, VISITOR
from tests.support import succeed

SECONDS = 60  # three wraps of the counter, and two rounds of the sequence numbers


def write(folder, logs):
    for name, lines in logs.items():
        (folder / f"{name}.log").write_text("\r\n".join([BOOT, *lines]))
    return [(name, folder / f"{name}.log") for name in logs]


def test_logs_as_boards_print_them_become_whole_bursts(tmp_path):
    heard = {name: boards.log(name, SECONDS) for name in "abc"}
    heard["a"] = heard["a"][1100:]  # its logger began late
    heard["b"] = heard["b"][:900] + boards.log("b", SECONDS, boot=1)[1000:]
    heard["d"] = boards.log("d", SECONDS, layout="cir0", rounds_up=False)
    heard["e"] = boards.log("e", SECONDS, rounds_up=False)
    logs = {name: [each.line for each in own] for name, own in heard.items()}
    logs["c"][500] = logs["c"][500].replace('"ts":[', '"ts":[1,')  # a wild time
    logs["c"][600] = logs["c"][600][:99]
    logs["c"].insert(700, logs["c"][700])
    del heard["c"][600], heard["c"][500]
    *named, (_, last) = write(tmp_path, logs)
    (tmp_path / "site.toml").write_text(site_toml(SITE))
    words = [*(path for _, path in named), f"e={last.rename(tmp_path / 'ttyACM4.txt')}"]
    succeed("cirloc", "import", "listener", *words, "--site=site.toml", "--out=a.h5", cwd=tmp_path)

    expected = np.zeros((SECONDS * 10 * 4, 6), np.int64)
    for name, own in heard.items():
        rows = [each.burst for each in own]
        expected[rows, SITE.index(name)] = [each.window_start for each in own]
    of_tags = np.arange(len(expected)) % 4 >= 2
    with h5py.File(tmp_path / "a.h5") as file:
        assert np.array_equal(file["window_start"], expected[of_tags])
        assert np.array_equal(file["reference/window_start"], expected[~of_tags])
        assert file["tag"][:].tolist() == [tag_id(TROLLEY), tag_id(VISITOR)] * SECONDS * 10
        assert np.ptp(file["time_s"] - boards.bursts(SECONDS, 10)[0][of_tags]) < 0.002


@pytest.mark.parametrize("taps", [True, False])
def test_an_import_locates_with_no_survey(tmp_path, taps):
    logs = {name: [each.line for each in boards.log(name, taps=taps)] for name in SITE.names}
    import_listener(write(tmp_path, logs), tmp_path / "a.h5", SITE, False)
    first_day(tmp_path / "a.h5", tmp_path / "bundle", None, None, False)
    succeed("cirloc", "locate", "bundle", "a.h5", "--out", "a.csv", cwd=tmp_path)
    found = pd.read_csv(tmp_path / "a.csv").query(f"tag == {tag_id(TROLLEY)} and time_s > 2")
    truth = boards.place(TROLLEY, found.time_s + 0.02)
    errors_m = np.linalg.norm(found[["x", "y"]] - truth[:, :2], axis=1)
    assert np.mean(errors_m < 0.15) > 0.9


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lines: [], r"c.log has no usable line.* 1 lines that hold no frame"),
        (lambda lines: lines[:15], "cannot be matched"),
        (lambda lines: [each for each in lines if "4188" in each], "two tags or more"),
        (lambda _: [boards.line(1, 1, boards.frame(each, 0)) for each in TWINS], "both have"),
    ],
)
def test_a_log_that_cannot_be_used_is_named(tmp_path, spoil, message):
    logs = {name: [each.line for each in boards.log(name)] for name in "abc"}
    with pytest.raises(CirlocError, match=message):
        import_listener(
            write(tmp_path, logs | {"c": spoil(logs["c"])}), tmp_path / "a.h5", SITE, False
        )
    assert not (tmp_path / "a.h5").exists()
