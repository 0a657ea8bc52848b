"""Encoder, head and tracker for the simulation. They carry each burst's number to its position."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import numpy as np

from cirloc_shared.bundle import Bundle, EncoderEntry, Manifest, sha256
from cirloc_shared.calibration import Calibration
from cirloc_shared.columns import LOCATED, UNLIKE_SURVEY, Columns, Records, Tracks
from cirloc_shared.preparation import Preparation
from cirloc_shared.site import Receiver, ReferenceTag, Site
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase, unwrap
from tests.virtual.plan import BEACONS

BURST, RECEIVER, NEEDS, VERSION = range(4)
"""The latents: which burst, from whom, how many links the head needs, and of which encoder."""
CABLE_TICKS = 7
"""Receiver r hears a burst r times so many hardware ticks after receiver 0."""
FIRST_BEACON = 900
SYNC_S = 100e-9
"""No link of a free clock may be further from the others of its burst."""
MOST_DOUBTS = 10
"""Nor further than so many times the standard error that is claimed for the worst of them."""


@cache
def bundle(radio, receivers, version):
    names, content = [str(r) for r in range(receivers)], b"%d" % version
    beacons = [ReferenceTag(FIRST_BEACON + i, (i, 0, 0)) for i in range(BEACONS)]
    beacons *= radio.clocks == "free"
    manifest = Manifest(
        Site(radio, tuple(map(Receiver, names)), tuple(beacons)),
        "stand-in",
        "solver",
        Preparation("timing"),
        Calibration(baseline_m={str(tag.id): dict.fromkeys(names, 0.0) for tag in beacons}),
        height_m=1.0,
        latents=4,
        latent_type="float32",
        encoders=dict.fromkeys(names, EncoderEntry("e.tflite", 1.0, 0)),
        sha256={"e.tflite": sha256(content)},
    )
    return Bundle(manifest, {"e.tflite": content})


def version_of(loaded):
    return int(loaded.files["e.tflite"])


class Encoder:
    def __init__(self, loaded, receiver):
        self.manifest, self.id, self.version = (
            loaded.manifest,
            loaded.encoder_id,
            version_of(loaded),
        )
        self._base = TimeBase.of(loaded.manifest.site.radio)

    def __call__(self, windows):
        latents = windows.cir.copy()  # in the simulation, a window is its latents
        latents[:, VERSION] = self.version
        t_cir = (windows.window_start << self._base.shift) & self._base.mask
        return Records(windows.tag, t_cir, latents), np.ones(len(latents), bool)


@dataclass(frozen=True, slots=True)
class Fixes(Columns):
    position: np.ndarray
    radius_m: np.ndarray
    z_radius_m: np.ndarray
    refusal: np.ndarray
    apart_m: np.ndarray  # the most by which two links' times differ, beyond their rounding

    @property
    def located(self):
        return self.refusal == LOCATED


class Fuser:
    def __init__(self, loaded):
        self._version = version_of(loaded)
        base = self._base = TimeBase.of(loaded.manifest.site.radio)
        # A free clock takes its cable in.
        self._cable = 0 if base.free_clocks else CABLE_TICKS << base.shift
        self._most_apart = base.ticks(SYNC_S) if base.free_clocks else 0

    def __call__(self, bursts, drift_s):
        latents, empty = bursts.latents, ~bursts.heard
        one = np.arange(len(bursts))[:, None], bursts.heard.argmax(axis=1)[:, None]
        first = latents[one]
        assert (empty | (latents[..., VERSION] == self._version)).all(), "another encoder's latents"
        assert (empty | (latents[..., BURST] == first[..., BURST])).all(), "two bursts are mixed"
        assert (latents[..., RECEIVER] == bursts.receiver).all(), "a link has the wrong receiver"
        sent = bursts.t_cir - bursts.receiver * np.int64(self._cable)
        apart = np.abs(unwrap(sent - sent[one], 0, self._base.bits))
        assert (empty | (apart <= self._most_apart)).all(), "links of two clocks are mixed"
        enough = bursts.heard.sum(axis=1) >= first[:, 0, NEEDS]
        refusal, radius_m = np.where(enough, LOCATED, UNLIKE_SURVEY), first[:, 0, NEEDS]
        ticks = (apart * bursts.heard).max(axis=1) - (2 << self._base.shift)
        apart_m = ticks / self._base.rate_hz * LIGHT_M_PER_S
        return Fixes(first[:, 0, :3], radius_m, radius_m, refusal.astype(np.uint8), apart_m)


def with_doubt(fixes, doubt_m):
    assert (fixes.apart_m < MOST_DOUBTS * doubt_m.max(axis=1)).all(), (
        "a clock errs beyond its doubt"
    )
    return fixes


class Tracker:
    def __init__(self, manifest):
        self._latest_s = {}

    def __call__(self, tag, time_s, fixes):
        for each, when_s in zip(tag.tolist(), time_s.tolist(), strict=True):
            assert when_s > self._latest_s.get(each, -np.inf), "a track goes back in time"
            self._latest_s[each] = when_s
        return Tracks(fixes.position, fixes.position, fixes.radius_m)


class Idle:
    """In the place of the watchers of the model's quality."""

    def __init__(self, manifest):
        pass

    def observe(self, *_):
        pass

    def update(self, *_):
        pass

    def alarms(self):
        return ()


class Budget:
    items = 10**6

    @contextmanager
    def spent_on(self, items):
        yield


@contextmanager
def installed():
    with ExitStack() as stack:
        stack.enter_context(patch("cirloc_edge.changeover.Encoder", Encoder))
        parts = {"Fuser": Fuser, "Tracker": Tracker, "Misfit": Idle}
        parts["with_doubt"] = with_doubt
        stack.enter_context(patch.multiple("cirloc_central.locating.pipeline", **parts))
        yield
