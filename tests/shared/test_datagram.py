import re
from pathlib import Path

import numpy as np
import pytest

from cirloc_shared.columns import Windows
from cirloc_shared.datagram import ETHERNET_BYTES, Codec


def windows(rng, count, taps, dtype=np.int16):
    cir = rng.integers(-(2**15), 2**15, (count, taps, 2)).astype(dtype)
    tag = rng.integers(0, 2**32, count, np.uint32)
    return Windows(tag, np.sort(rng.integers(0, 2**63, count)), cir)


@pytest.mark.parametrize("seed", range(20))
def test_windows_survive_the_trip(seed):
    rng = np.random.default_rng(seed)
    taps, dtype = rng.integers(8, 180), [np.int16, np.float32][seed % 2]
    sent = windows(rng, rng.integers(1, 40), taps, dtype)
    datagrams = Codec(taps).pack(sent, 2**32 - 1, 99)
    parsed = Codec(taps).parse(datagrams)
    assert max(map(len, datagrams)) <= ETHERNET_BYTES
    assert (parsed.watermark, parsed.sequences[0], parsed.bad) == (99, 2**32 - 1, {})
    for name in sent.__match_args__:
        np.testing.assert_array_equal(getattr(parsed.windows, name), getattr(sent, name))


def test_the_example_in_the_docs_means_what_they_say():
    page = (Path(__file__).parents[2] / "docs" / "datagram.md").read_text()
    lines = re.search(r"```text\n(.*?)```", page, re.S)[1].splitlines()
    parsed = Codec(8).parse([bytes.fromhex("".join(line.split("#")[0] for line in lines))])
    assert (parsed.sequences, parsed.watermark) == ([7], 1_002_000)
    assert (parsed.windows.tag[0], parsed.windows.window_start[0]) == (42, 1_000_000)
    assert parsed.windows.cir[0, 2:4].tolist() == [[300, -2], [100, 1]]


def test_each_fault_is_counted_and_spoils_no_other_datagram():
    good = Codec(60).pack(windows(np.random.default_rng(0), 2, 60), 0, 0)[0]
    changed = [good[:at] + b"\x09" + good[at + 1 :] for at in (0, 4, 5, 6)]
    parsed = Codec(60).parse([b"", good[:-1], *changed, good])
    assert parsed.bad == {"length": 2, "magic": 1, "version": 1, "sample type": 1, "taps": 1}
    assert len(parsed.windows) == 2
