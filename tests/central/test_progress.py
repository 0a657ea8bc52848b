import numpy as np
import pytest

from cirloc_central.joining.lanes import Lanes
from cirloc_central.joining.progress import BacklogProgress, Mark, Progress
from cirloc_shared.columns import Records
from cirloc_shared.site import Radio
from cirloc_shared.timebase import RadioClock, TimeBase

BASE = TimeBase.of(Radio(998.4e6, 128 * 499.2e6, 96, counter_bits=40))
NAMES = tuple("abcdef")
MS = 1_000_000


class Shard(Progress):
    def __init__(self):
        super().__init__(BASE, 20 * MS)
        self.clock, self.marks = RadioClock(BASE, 0, 0), dict.fromkeys(NAMES, Mark())

    def tick(self, now_ms, names=NAMES, shift_s=0.0):
        counter = BASE.ticks(now_ms / 1e3 + shift_s) & BASE.mask
        for name in names:
            self.marks[name] = Mark(self.clock.unwrap(counter, now_ms * MS), now_ms * MS)
        self.reset = self.advance(now_ms * MS)
        self.steer(self.clock)
        return self.waited_for()


@pytest.fixture
def shard():
    shard = Shard()
    shard.tick(0)
    return shard


def test_a_stalled_receiver_is_waited_for_no_longer_than_the_deadline(shard):
    waits = ["a" in shard.tick(now, NAMES[1:]) for now in range(5, 50, 5)]
    assert waits == [True] * 4 + [False] * 5
    assert "a" in shard.tick(50)


def test_after_a_gap_of_several_wraps_all_are_waited_for_again(shard):
    assert len(shard.tick(60_000, NAMES[:4])) == 6
    assert (shard.marks["a"].ticks, shard.reset) == (BASE.ticks(60), False)


@pytest.mark.parametrize("shift_s", [-5, 5])
def test_one_wild_clock_holds_no_one_back(shard, shift_s):
    for now in range(5, 100, 5):
        shard.tick(now, "a", shift_s)
        shard.tick(now, NAMES[1:])
    assert shard.watermarks(NAMES).min() == shard.marks["b"].ticks
    states = [shard.state(name, shard.clock, 100 * MS) for name in NAMES]
    assert states == ["wild clock"] + ["ok"] * 5


def test_a_reset_of_all_clocks_is_followed(shard):
    assert len(shard.tick(5, shift_s=-4)) == 6
    assert shard.reset
    assert abs(shard.clock.at(5 * MS) - shard.marks["a"].ticks) < 10


def test_a_burst_whose_records_are_each_held_up_is_joined_late(shard):
    lanes, late = Lanes(NAMES, 1000), []
    record = Records(np.uint32([7]), np.int64([BASE.ticks(0.001)]), np.zeros((1, 8)))
    for now in range(10, 1000, 10):
        if now % 100 == 0 and now <= 600:
            lanes.live.add(now // 100 - 1, record, now * MS)
        shard.tick(now, NAMES[: now // 100])
        assert not lanes.take_live(shard, (now - 20) * MS, 3)
        late += lanes.take_late(shard, BacklogProgress(), now * MS)
    assert [joined.bursts.heard.sum() for joined in late] == [6]


def test_a_refused_burst_is_tried_again_only_if_more_records_may_come(shard):
    lanes = Lanes(NAMES, 1000)
    times = np.int64([BASE.ticks(0.001), BASE.ticks(0.020)])
    for receiver in range(3):
        lanes.live.add(receiver, Records(np.uint32([7, 7]), times, np.zeros((2, 8))))
    shard.tick(10)
    refused = lanes.take_live(shard, 1, 3)
    assert lanes.retry(shard, refused).tolist() == [False, True]
    assert sum(join.waiting for join in lanes.all) == 3
