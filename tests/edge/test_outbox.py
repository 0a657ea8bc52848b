import numpy as np
import pytest

from cirloc_edge.outbox import BACKLOG_WINDOW, Batch, Outbox
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.columns import Records
from cirloc_shared.wire import LIVE_WINDOW

MS = 1_000_000


def batch_of(count, now=0):
    columns = np.zeros(count, np.uint32), np.zeros(count, np.int64), np.zeros((count, 8))
    return Batch("id", Records(*columns), now // MS, now)


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_lost_uncounted_whatever_the_link_does(seed):
    rng = np.random.default_rng(seed)
    outbox, sizes, sent, last = Outbox(rng.choice([5000, 10**6])), [], 0, [0, 0]
    for now in range(0, 20_000 * MS, 40 * MS):
        if now < 10_000 * MS:
            sizes.append(rng.integers(0, 200))
            outbox.put(batch_of(sizes[-1], now), now)
            if rng.random() < 0.03:
                outbox.restart()
                last = [0, 0]
            if 3000 * MS < now < 7000 * MS:
                continue
        while taken := outbox.take(now):
            batch, backlog = taken
            assert batch.sequence > last[backlog]
            last[backlog], sent = batch.sequence, sent + len(batch.records)
        if rng.random() < 0.3 or now > 19_000 * MS:
            outbox.acknowledge(
                pb.Ack(live=last[0], live_read=last[0], backlog=last[1], backlog_joined=last[1])
            )
        assert outbox.acknowledged + outbox.waiting + outbox.dropped.total() == sum(sizes)
    assert outbox.waiting == 0
    assert outbox.dropped or outbox.acknowledged == sum(sizes) <= sent


def test_live_batches_pass_the_backlog_which_is_sent_a_window_at_a_time():
    outbox = Outbox(10**6)
    for _ in range(100):
        outbox.put(batch_of(400), 0)
    outbox.restart()
    outbox.put(batch_of(1), 0)
    sent = [taken for now in range(100) if (taken := outbox.take(now * 4 * MS))]
    assert [backlog for _, backlog in sent[:2]] == [False, True]
    assert len(sent) == 1 + BACKLOG_WINDOW


def test_a_server_that_reads_slowly_gets_fewer_and_larger_batches():
    outbox, sent = Outbox(10**6), []
    for now in range(100):
        outbox.put(batch_of(2, now * MS), now * MS)
        sent += filter(None, [outbox.take(now * MS)])
    assert len(sent) == LIVE_WINDOW
    outbox.acknowledge(pb.Ack(live_read=16))
    batch, backlog = outbox.take(100 * MS)
    assert (len(batch.records), batch.watermark, backlog) == (2 * (100 - LIVE_WINDOW), 99, False)
