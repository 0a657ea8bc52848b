import numpy as np
import pytest

from cirloc_central.progress import Progress, Sender
from cirloc_shared.site import Radio
from cirloc_shared.timebase import TimeBase

BASE = TimeBase.of(Radio(998.4e6, 128 * 499.2e6, 96, counter_bits=40))
SENDERS = [Sender(str(i), 0) for i in range(6)]
MS = 1_000_000


@pytest.fixture
def progress():
    progress = Progress(BASE, 20 * MS)
    for sender in SENDERS:
        progress.connect(sender)
    return progress


def tick(progress, now_ms, senders=SENDERS, shift_s=0.0):
    counter = BASE.ticks(now_ms / 1e3 + shift_s) & BASE.mask
    for sender in senders:
        progress.report(sender, progress.unwrap(counter, now_ms * MS), now_ms * MS)
    progress.advance(now_ms * MS)
    return progress.waited_for()


def test_a_stalled_receiver_is_waited_for_no_longer_than_the_deadline(progress):
    tick(progress, 0)
    waits = [SENDERS[0] in tick(progress, now, SENDERS[1:]) for now in range(5, 50, 5)]
    assert waits == [True] * 4 + [False] * 5
    assert SENDERS[0] in tick(progress, 50)


def test_after_a_long_quiet_all_are_waited_for_again(progress):
    tick(progress, 0)
    assert len(tick(progress, 60_000, SENDERS[:4])) == 6


@pytest.mark.parametrize("shift_s", [-5, 5])
def test_one_wild_clock_holds_no_one_back(progress, shift_s):
    for now in range(0, 100, 5):
        tick(progress, now, SENDERS[:1], shift_s)
        waited = tick(progress, now, SENDERS[1:])
    assert min(waited.values()) == waited[SENDERS[1]]
    states = [progress.state(sender, 100 * MS) for sender in SENDERS]
    assert states == ["wild clock"] + ["ok"] * 5


def test_a_gap_of_several_wraps_is_counted(progress):
    before, after = tick(progress, 0), tick(progress, 60_000)
    assert after[SENDERS[0]] - before[SENDERS[0]] == BASE.ticks(60)
    assert progress.resets == 0


def test_a_reset_of_all_clocks_is_followed(progress):
    tick(progress, 0)
    waited = tick(progress, 5, shift_s=-4)
    assert (progress.resets, len(waited)) == (1, 6)
    assert abs(progress.clock.host_time_ns(np.array([waited[SENDERS[0]]]))[0] - 5 * MS) < 1000
