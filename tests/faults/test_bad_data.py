"""FPGAs that misbehave, one way after the other, against one running site."""

import time

import numpy as np
import pytest

from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_deploy.rehearsal.replay import Fpgas, schedule
from cirloc_deploy.rehearsal.trial import Collector
from cirloc_shared.columns import Windows
from cirloc_shared.datagram import Codec
from cirloc_shared.recording import Recording
from tests.support import SCENE, UTC_ERROR_S, assert_books_balance, played_until

pytestmark = pytest.mark.faults
CODEC, TICK_HZ = Codec(SCENE.radio.taps), SCENE.radio.tick_rate_hz


@pytest.fixture(scope="module")
def running(bundle, tmp_path_factory):
    with LocalSite(bundle, tmp_path_factory.mktemp("site")) as local:
        yield local, local.start()


class Faulty(Fpgas):
    """`fault(self, receiver, datagrams)` gives the datagrams that are really sent."""

    def __init__(self, local, fault):
        super().__init__(local.site, local.targets())
        self.fault, self.held, self.rng = fault, [[] for _ in range(8)], np.random.default_rng(0)

    def transmit(self, receiver, datagrams):
        super().transmit(receiver, self.fault(self, receiver, datagrams))


def changed(datagrams, ticks=0, cir=lambda cir: cir):
    parsed = CODEC.parse(datagrams)
    old = parsed.windows
    new = Windows(old.tag, old.window_start + ticks, cir(old.cir).astype(np.int16))
    return CODEC.pack(new, parsed.sequences[0], (parsed.watermark + ticks + 2**63) % 2**64 - 2**63)


def duplicated(fpgas, receiver, datagrams):
    fpgas.held[receiver] += datagrams  # once at once, and once more a while later
    old = fpgas.held[receiver]
    return datagrams * 2 + ([old.pop(0)] if len(old) > 50 else [])


def reordered(fpgas, receiver, datagrams):
    held, fpgas.held[receiver] = fpgas.held[receiver], []
    if fpgas.rng.random() < 0.1:
        fpgas.held[receiver], datagrams = datagrams, []
    return datagrams + held


def late(fpgas, receiver, datagrams):
    held = fpgas.held[receiver] + datagrams
    due = max(0, len(held) - 50 * (receiver == 2))
    fpgas.held[receiver] = held[due:]
    return held[:due]


def wrapping(fpgas, receiver, datagrams):
    fpgas.held[0] = fpgas.held[0] or [2**47 - CODEC.parse(datagrams).watermark - int(TICK_HZ)]
    return changed(datagrams, fpgas.held[0][0])  # a second before the fine ticks wrap


def reset(fpgas, receiver, datagrams):
    return changed(datagrams, -int(3600 * TICK_HZ) * (time.monotonic() > fpgas.started_s + 1))


def wild(fpgas, receiver, datagrams):
    return changed(datagrams, int(fpgas.rng.integers(-(2**45), 2**45)) * (receiver == 4))


def slightly_wild(fpgas, receiver, datagrams):
    return changed(datagrams, int(fpgas.rng.integers(-30, 30)) * (receiver == 4))


def zeros(fpgas, receiver, datagrams):
    return changed(datagrams, cir=lambda cir: cir * (receiver != 1))


def clipped(fpgas, receiver, datagrams):
    return (
        changed(datagrams, cir=lambda cir: np.clip(cir * 1000.0, -32768, 32767))
        if receiver < 2
        else datagrams
    )


@pytest.mark.parametrize(
    "fault", [duplicated, reordered, late, wrapping, reset, wild, zeros, clipped, slightly_wild]
)
def test_no_stall_and_no_confident_wrong_position(running, recording, fault):
    local, client = running
    rows, before = np.arange(4400), assert_books_balance(client)[0].positions
    with (
        Recording(recording) as source,
        Collector(client.subscribe(late=True, keep_repeats=True)) as collector,
    ):
        # A tag for each burst, so that its position is known for its own whatever the clocks say.
        fpgas, takes = Faulty(local, fault), schedule(source, rows, rate_hz=250, tags=len(rows))
        sent = fpgas.play(played_until(lambda: len(collector) > 600, takes))
        assert sent < len(rows), "the site stalled for as long as the fault lasted"
        published = assert_books_balance(client)[0].positions - before
        wait_until(lambda: len(collector) >= published, 30, "the positions")
        got, _ = collector.taken()
        error_m = np.hypot(*(got.position - source.truth()[rows[got.tag - 1]])[:, :2].T)
    assert len(set(got.tag)) == len(got) > 0.8 * sent
    sent_s = fpgas.started_s + got.tag / 250 + time.time() - time.monotonic()
    assert np.abs(got.utc_ns * 1e-9 - sent_s)[~got.time_in_doubt].max(initial=0) < UTC_ERROR_S
    assert np.mean(error_m > np.maximum(1, 3 * got.radius_m)) <= 0.001
