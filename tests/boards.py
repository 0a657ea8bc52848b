"""What six boards with Decawave's `listener` firmware would print in a simulated room."""

import json
import os
import pty
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from cirloc_shared import tag_addresses
from cirloc_shared.site import Radio, Receiver, ReferenceTag, Site
from cirloc_training.simulator import Hardware, Scene, Simulator

RADIO = Radio(998.4e6, 63.8976e9, 16, 40, clocks="free")
OFFSET, WRAP = 4, 1 << 40
PLACES = {
    "a": (0.2, 0.2, 2.6),
    "b": (5.0, 0.2, 0.8),
    "c": (9.8, 0.2, 2.6),
    "d": (9.8, 6.8, 0.8),
    "e": (5.0, 6.8, 2.6),
    "f": (0.2, 6.8, 0.8),
}
BEACONS = {"04:02:C1:86:CF:B2:00:01": (3.0, 3.5, 2.5), "04:02:C1:86:CF:B2:00:02": (7.0, 3.5, 2.5)}
TROLLEY, VISITOR = "04:02:C1:86:CF:B2:04:92", "0x1A2B"
SENDERS = (*BEACONS, TROLLEY, VISITOR)
TWINS = ("00:00:00:00:00:00:00:00", "00:00:00:41:06:71:DB:01")  # their CRCs are equal
SITE = Site(
    RADIO,
    tuple(Receiver(name, place) for name, place in PLACES.items()),
    tuple(ReferenceTag(tag_addresses.tag_id(a), place, a) for a, place in BEACONS.items()),
)
BOOT = '{"device_id"="DECA0130","PANID="DECA","addr"="492","partID"="CFB20492","lotID"="402C186"}'


class Heard(NamedTuple):
    """One frame at one board."""

    time_s: float
    burst: int
    window_start: int
    line: str


def place(address, time_s):
    """[time, 3]. The two tags go round the room, in opposite directions."""
    if address in BEACONS:
        return np.tile(BEACONS[address], (len(time_s), 1))
    angle = time_s * (0.4 if address == TROLLEY else -0.3)
    return np.column_stack([5 + 3 * np.cos(angle), 3.5 + 2 * np.sin(angle), 1.2 + 0 * angle])


def frame(address, sequence):
    """A blink from a long address, or a data frame from a short one."""
    if address.startswith("0x"):
        return f"4188{sequence % 256:02x}cadeffff{address[4:]}{address[2:4]}".lower()
    return f"c5{sequence % 256:02x}{''.join(address.split(':')[::-1])}".lower()


def line(utime_us, stamp, content, cir=None, layout="cir"):
    """`cir` is the first path's index in 64ths of a tap, and [tap, 2] taps."""
    ts = [stamp] if layout == "cir" else stamp
    fields = {"utime": utime_us % 2**32, "ts": ts, "dlen": len(content) // 2, "d": content}
    if cir:
        index, taps = cir
        own = {"o": OFFSET, "fp_idx": index * 1000 // 64 / 1000, "rcphase": 1.03, "angle": -2.588}
        own |= {"real": taps[:, 0].tolist(), "imag": taps[:, 1].tolist()}
        fields[layout] = [own] if layout == "cir" else own
    return json.dumps(fields, separators=(",", ":"))


@cache
def bursts(seconds, rate_hz):
    """The times, senders and frames of all bursts, and what wired receivers measured of them."""
    count = np.arange(round(seconds * rate_hz))
    ppm = (-9, 3, 12, -2)
    times = [(count + (i + 1) / 5) / rate_hz * (1 + ppm[i] * 1e-6) for i in range(len(SENDERS))]
    time_s = np.column_stack(times).ravel()
    position = np.stack([place(*pair) for pair in zip(SENDERS, times, strict=True)], 1)
    frames = [frame(address, 50 * i + n) for n in count for i, address in enumerate(SENDERS)]
    radio = replace(RADIO, taps=17, counter_bits=64, clocks="shared", bandwidth_hz=499.2e6)
    scene = Scene(
        (10, 7, 3),
        replace(radio, carrier_hz=6.5e9),
        SITE.receivers,
        reference_tags=(),
        obstacles=(),
        hardware=Hardware(pulse="dw1000", lead_taps=OFFSET + 1),
    )
    return time_s, frames, Simulator(scene).measure(position.reshape(-1, 3), time_s)


def log(receiver, seconds=8, rate_hz=10, layout="cir", rounds_up=True, taps=True, boot=0):
    """All that one board hears. Each `boot` has its own origin of both clocks."""
    time_s, frames, measured = bursts(seconds, rate_hz)
    column = list(PLACES).index(receiver)
    ppm = np.random.default_rng(column).uniform(-10, 10)
    origin, origin_us = np.random.default_rng([column, boot]).integers(WRAP, size=2).tolist()
    heard = []
    for burst in np.flatnonzero(measured.heard[:, column]).tolist():
        cir, ticks = measured.cir[burst, column], int(measured.window_start[burst, column])
        ticks += origin + round(ticks * ppm * 1e-6)
        size = np.hypot(*cir.T.astype(float))
        low, high = size[OFFSET : OFFSET + 2]
        edge = int(np.clip(64 * (0.3 * size.max() - low) / max(high - low, 1), 1, 63))
        skip = int(rounds_up or edge >= 32)
        text = line(
            origin_us + round(time_s[burst] * 1e6),
            (ticks + 64 * OFFSET + edge) % WRAP,
            frames[burst],
            (745 * 64 + edge, cir[skip : skip + 16]) if taps else None,
            layout,
        )
        heard.append(Heard(time_s[burst], burst, (ticks + 64 * skip) % WRAP, text))
    return heard


class Cable:
    """A pseudo-terminal that can be plugged in at `path`, as udev links a board's port."""

    def __init__(self, path):
        self.path, self._ends = path, ()

    def plug(self):
        self._ends = pty.openpty()
        os.set_blocking(self._ends[0], False)
        self.path.symlink_to(os.ttyname(self._ends[1]))
        return self

    def send(self, text):
        os.write(self._ends[0], text.encode("latin-1"))

    def close(self):
        self.path.unlink(missing_ok=True)
        for end in self._ends:
            os.close(end)
        self._ends = ()
