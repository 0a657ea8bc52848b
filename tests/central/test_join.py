import numpy as np
import pytest

from cirloc_central.joining import burst_log
from cirloc_central.joining.burst_log import SAME_NS, BurstIds, BurstLog
from cirloc_central.joining.join import Join
from cirloc_central.joining.order import FAR
from cirloc_central.joining.spans import Spans
from cirloc_shared.columns import Records
from cirloc_shared.timebase import GATE_S, TimeBase

GATE = 1000
BASE = TimeBase(0, 30, GATE / GATE_S, 1)  # it wraps in 10.7 s


@pytest.mark.parametrize("seed", range(30))
def test_links_in_any_order_give_each_burst_once_and_whole(seed):
    rng = np.random.default_rng(seed)
    receivers, origin = rng.integers(3, 300), int(rng.integers(-(2**60), 2**60))
    tags, links, expected = rng.integers(0, 2**32, 5), [], {}
    for slot in range(60):
        for tag in rng.choice(tags, rng.integers(1, 4), replace=False):  # at the same moment
            heard = rng.choice(receivers, rng.integers(1, 4), replace=False).tolist()
            times = (origin + slot * 3 * GATE + rng.integers(0, GATE // 2, len(heard))).tolist()
            expected[tag, min(times)] = dict(zip(heard, times, strict=True))
            links += [(tag, time, r) for time, r in zip(times, heard, strict=True)]
    copies = [(tag, time + 1, r) for tag, time, r in links[::7]]
    tag, time, receiver = rng.permutation(np.array(links + copies, np.int64)).T
    records = Records(tag.astype(np.uint32), time, time[:, None] * 3)

    join = Join(records, receiver.astype(np.int16), GATE)

    rows = rng.permutation(len(join))
    bursts, found = join.bursts(rows), {}
    assert (bursts.latents[..., 0] == bursts.t_cir * 3).all()
    for i, heard in enumerate(bursts.heard):
        own = zip(bursts.receiver[i, heard], bursts.t_cir[i, heard], strict=True)
        found[bursts.tag[i], join.start[rows[i]]] = dict(own)
    assert (len(join), found) == (len(expected), expected)
    assert (join.copies - join.size).sum() == len(copies)
    marks = np.where(rng.random(receivers) < 3 / receivers, origin + 90 * GATE, FAR)
    marks[receiver[0]] = -FAR
    resting = rng.random(receivers) < rng.choice([0, 0.5, 1])
    neighbours = rng.integers(0, receivers, (receivers, 20)).astype(np.int16)
    missing = []
    for tag, start in zip(join.tag, join.start, strict=True):
        own = list(found[tag, start])
        awaited = {*np.flatnonzero(~resting), *neighbours[own].ravel()} - set(own)
        missing.append({r for r in awaited if marks[r] <= start + GATE})
    waits, wanted = join.awaited(marks, resting, neighbours)
    assert waits.tolist() == [bool(each) for each in missing]
    assert set(np.flatnonzero(wanted)) == {r for each in missing for r in each if resting[r]}
    assert (np.diff(join.start) >= 0).all()


def ids(tag, time):
    return BurstIds(np.asarray(tag, np.uint32), time & BASE.mask, time * 10)


@pytest.mark.parametrize("seed", range(5))
def test_the_log_holds_just_what_was_added_through_wraps(seed):
    rng, log = np.random.default_rng(seed), BurstLog(BASE)
    tag, added = rng.integers(0, 3, 30_000), rng.random(30_000) < 0.5
    time = np.arange(30_000) << 17  # the same counters come again after each wrap
    added[np.flatnonzero(added)[14_000:]] = False
    for rows in rng.permutation(np.flatnonzero(added).reshape(70, -1)):
        log.add(ids(tag[rows], time[rows]))
    for asked in np.array_split(np.arange(30_000), 30):
        jitter = rng.integers(-GATE, GATE + 1, len(asked))
        assert (log.holds(ids(tag[asked], time[asked] + jitter)) == added[asked]).all()
        assert not log.holds(ids(tag[asked] + 9, time[asked])).any()


def test_the_log_says_what_it_has_forgotten():
    log, time = BurstLog(BASE, 2 * burst_log.BLOCK), np.arange(5 * burst_log.BLOCK) * 30 * GATE + 9
    log.add(everything := ids(np.zeros(len(time)), time))
    assert (log.holds(everything) == (everything.when_ns > log.forgotten_ns - SAME_NS)).all()
    assert log.forgotten_ns > SAME_NS


@pytest.mark.parametrize("seed", range(10))
def test_spans_cover_just_what_was_added(seed):
    rng, spans, covered = np.random.default_rng(seed), Spans(), np.zeros(1000, bool)
    for first, length in rng.integers([3, 0], [900, 40], (30, 2)):
        spans.add(first, first + length)
        covered[first - 2 : first + length + 3] = True
        assert (spans.near(np.arange(1000), 2) == covered).all()
