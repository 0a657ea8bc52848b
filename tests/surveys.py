"""Captures and tracks as the agents and a reference system would have written them."""

import numpy as np

from cirloc_shared import capture
from cirloc_shared.columns import Windows
from cirloc_shared.datagram import Codec
from cirloc_shared.measurements import Measurements

UTC_S = 1_800_000_000


def changed(measured, **dense):
    """With another `cir`, `window_start` or `heard`, each [burst, receiver]."""
    own = {name: getattr(measured, name) for name in ("cir", "window_start", "heard")}
    return Measurements.from_dense(**own | dense)


def write_captures(folder, site, tag, time_s, measured, skews_s=None, receivers=None):
    """Bursts in the order of `time_s` reach each host every 20 ms, about a millisecond late."""
    codec, random = Codec(site.radio.taps), np.random.default_rng(0)
    mask = (1 << min(site.radio.counter_bits, 63)) - 1
    firsts = np.unique(time_s // 0.02, return_index=True)[1]
    ticks = np.where(measured.heard, measured.window_start, -(2**62)).max(axis=1)
    for r, name in enumerate(site.names):
        if receivers is not None and r not in receivers:
            continue
        writer = capture.CaptureWriter(folder, name)
        windows = Windows(tag, measured.window_start[:, r] & mask, measured.cir[:, r])
        for rows in np.split(np.arange(len(tag)), firsts[1:]):
            part = windows[rows[measured.heard[rows, r]]]
            utc_s = time_s[rows[-1]] + random.exponential(1e-3) + (skews_s or {}).get(r, 0)
            datagrams = codec.pack(part, 0, int(ticks[rows[-1]]) & mask)
            writer.append(datagrams, UTC_S * 10**9 + round(utc_s * 1e9))
        writer.close()
        assert not writer.lost


def write_track(path, time_s, position, header="time_s,x,y,z"):
    np.savetxt(path, np.column_stack([time_s, position]), "%.4f", ",", header=header, comments="")
    return path
