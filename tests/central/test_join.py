from collections import defaultdict

import numpy as np
import pytest

from cirloc_central.joining import burst_log
from cirloc_central.joining.burst_log import BurstLog
from cirloc_central.joining.join import FAR, Join
from cirloc_shared.columns import Records

GATE = 1000


def records(*pairs):
    tag, time = np.array(pairs, np.int64).reshape(-1, 2).T
    return Records(tag.astype(np.uint32), time, time[:, None] * 3)


@pytest.mark.parametrize("seed", range(30))
def test_any_interleaving_gives_each_burst_once_and_whole(seed):
    rng = np.random.default_rng(seed)
    receivers, origin = rng.integers(3, 9), int(rng.integers(-(2**60), 2**60))
    tags = rng.integers(0, 2**32, 5)
    expected, streams, duplicates = {}, defaultdict(list), 0
    for slot in range(60):
        for tag in rng.choice(tags, rng.integers(1, 4), replace=False):  # at the same moment
            times = origin + slot * 3 * GATE + rng.integers(0, GATE // 2, receivers)
            heard = np.flatnonzero(rng.random(receivers) < 0.8)
            for receiver in heard:
                copies = 1 + (rng.random() < 0.05)
                streams[receiver] += [(tag, times[receiver])] * copies
                duplicates += copies - 1
            if len(heard):
                expected[tag, times[heard].min()] = {r: times[r] for r in heard}
    for stream in streams.values():
        stream.sort(key=lambda pair: pair[1])

    join, marks, found = Join(receivers, GATE), np.full(receivers, -FAR), []
    while any(streams.values()):
        receiver = rng.choice([r for r, stream in streams.items() if stream])
        stream, size = streams[receiver], rng.integers(1, 12)
        while size < len(stream) and stream[size][1] - stream[size - 1][1] < GATE:
            size += 1  # so that a duplicate comes with its original
        join.add(receiver, records(*stream[:size]))
        del stream[:size]
        marks[receiver] = stream[0][1] if stream else FAR
        if joined := join.take(marks):
            assert (np.diff(joined.start) >= 0).all()
            assert (joined.bursts.latents[..., 0] == joined.bursts.t_cir * 3).all()
            dense = joined.bursts.dense(receivers)
            for i, burst in enumerate(dense.t_cir):
                heard = {r: burst[r] for r in np.flatnonzero(dense.heard[i])}
                found.append(((joined.bursts.tag[i], joined.start[i]), heard))
    assert len(found) == len(expected)
    assert dict(found) == expected
    assert (join.waiting, join.duplicates) == (0, duplicates)


def test_a_burst_waits_for_a_receiver_until_its_watermark_or_the_deadline():
    join = Join(3, GATE)
    for receiver in (0, 1):
        join.add(receiver, records((7, 5000), (8, 9000)), arrival_ns=100)
    assert join.take(np.array([FAR, FAR, 5500]), overdue_ns=100) is None
    assert join.take(np.array([FAR, FAR, 6001]), overdue_ns=100).bursts.tag.tolist() == [7]
    assert (join.oldest_ns(0), join.oldest_ns(2)) == (100, FAR)
    assert join.take(np.array([FAR, FAR, 6001]), overdue_ns=101).bursts.tag.tolist() == [8]


@pytest.mark.parametrize("seed", range(5))
def test_the_log_holds_just_what_was_added(seed):
    rng, log = np.random.default_rng(seed), BurstLog(GATE)
    tag = rng.integers(0, 9, 30_000).astype(np.uint32)
    time, added = np.arange(30_000) * 3 * GATE, rng.random(30_000) < 0.5
    for rows in rng.permutation(np.flatnonzero(added)[:14_000].reshape(70, -1)):
        log.add(tag[rows], time[rows])
    added[np.flatnonzero(added)[14_000:]] = False
    asked = rng.choice(30_000, 500, replace=False)
    jitter = rng.integers(-GATE, GATE + 1, 500)
    assert (log.holds(tag[asked], time[asked] + jitter) == added[asked]).all()
    assert not log.holds(tag[asked] + 9, time[asked]).any()


def test_the_log_says_what_it_has_forgotten(monkeypatch):
    monkeypatch.setattr(burst_log, "MAX_BURSTS", 2 * burst_log.BLOCK)
    log, time = BurstLog(GATE), np.arange(5 * burst_log.BLOCK) * 3 * GATE
    tag = np.zeros(len(time), np.uint32)
    log.add(tag, time)
    assert (log.holds(tag, time) == (time > log.forgotten)).all()
    assert log.forgotten > 0
