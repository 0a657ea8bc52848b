import resource
import stat
from functools import partial

import numpy as np
import pytest

from cirloc_shared import capture
from cirloc_shared.capture import Capture, CaptureWriter
from cirloc_shared.errors import CirlocError
from tests.outputs import until

NAME = "../Tür 1"


@pytest.fixture
def written(tmp_path):
    random = np.random.default_rng(0)
    blocks = [
        (10**18 + i, [random.bytes(n) for n in random.integers(0, 60, random.integers(1, 4))])
        for i in range(12)
    ]
    writer = CaptureWriter(tmp_path, NAME)
    for utc_ns, datagrams in blocks:
        writer.append(datagrams, utc_ns)
    writer.close()
    return writer.path, blocks


def test_a_restart_leaves_the_earlier_file_alone(written, tmp_path):
    path, blocks = written
    datagrams = [b"x" * 65_507] + [b"y"] * 1000
    writer = CaptureWriter(tmp_path, NAME)
    writer.append(datagrams, 7)
    writer.close()
    assert set(tmp_path.iterdir()) == {path, writer.path}
    assert (Capture(path).receiver, list(Capture(path))) == (NAME, blocks)
    assert [each for _, block in Capture(writer.path) for each in block] == datagrams
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_cut_or_a_changed_byte_costs_only_its_block(written):
    path, blocks = written
    content, counts = path.read_bytes(), []
    for at in range(274, len(content)):
        path.write_bytes(content[:at])
        found = list(Capture(path))
        assert found == blocks[: len(found)]
        counts.append(len(found))
        path.write_bytes(content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :])
        damaged = Capture(path)
        assert list(damaged) == blocks[: len(found)] + blocks[len(found) + 1 :]
        assert damaged.skipped_bytes
    assert set(counts) == set(range(len(blocks)))


def test_a_full_disk_is_counted_and_the_capture_goes_on(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    writer = CaptureWriter(tmp_path, "a")
    writer.append([b"before"], 1)
    until(lambda: list(Capture(writer.path)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        writer.append([bytes(1000)] * 400, 2)
        until(lambda: writer.lost == 400)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.append([b"after"], 3)
    writer.append([bytes(60_000)] * (capture.MAX_WAITING_BYTES // 60_000 + 1), 4)
    writer.close()
    assert writer.lost > 400
    log = Capture(writer.path)
    assert (list(log), log.skipped_bytes) == ([(1, [b"before"]), (3, [b"after"])], 0)


def test_the_oldest_files_make_room_but_only_this_receivers(tmp_path, monkeypatch):
    def is_written(writer, utc_ns):
        return utc_ns in dict(Capture(writer.path))

    monkeypatch.setattr(capture, "PERIOD_S", 0.001)
    (other := CaptureWriter(tmp_path, "a?")).close()  # its files' names begin as ours do
    (released := tmp_path / "a_-20270102T181243Z-x.cirlog").write_bytes(capture.header("a!"))
    for run in range(2):
        writer = CaptureWriter(tmp_path, "a!", max_gb=0.00016)
        for utc_ns in range(20 * run, 20 * run + 20):
            writer.append([bytes(10_000)], utc_ns)
            until(partial(is_written, writer, utc_ns))
        writer.close()
    ours = set(tmp_path.iterdir()) - {other.path, released}
    assert other.path.exists()
    assert released.exists()
    assert 140_000 < sum(path.stat().st_size for path in ours) <= 160_000
    times = sorted(utc_ns for path in ours for utc_ns, _ in Capture(path))
    assert (times[0] > 20, times[-1]) == (True, 39)


def test_foreign_and_later_files_are_refused(written):
    path, _ = written
    content = path.read_bytes()
    for changed, message in (
        (b"time,x", "not a capture"),
        (content[:16] + b"\2" + content[17:], "later cirloc"),
    ):
        path.write_bytes(changed)
        with pytest.raises(CirlocError, match=message):
            Capture(path)
