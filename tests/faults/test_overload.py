import socket
import time

import grpc
import numpy as np
import pytest

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.bench.central import Load
from cirloc_deploy.rehearsal.bench.meter import Meter
from cirloc_deploy.rehearsal.bench.traffic import Pool
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import LocationsStub
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Windows
from cirloc_shared.datagram import MAX_BYTES, Codec
from cirloc_shared.recording import Recording
from tests.support import assert_books_balance

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def load(bundle, recording):
    loaded = Bundle.read(bundle)
    with Recording(recording) as source:
        pool = Pool.of(loaded, source)
    return lambda rate_hz: Load(loaded, pool, rate_hz, 1000)


def test_an_overloaded_server_sheds_and_counts(local, load):
    for rate_hz in (200_000, 400_000, 800_000):  # up to one that is too much for this processor
        figures = load(rate_hz).measure(server := local.start_server(), 3)
        if figures.central_lost:
            break
    assert "the server cannot keep up" in server.log.read_text()
    (status,) = assert_books_balance(Client(server.address))
    assert status.books.dropped["overload"] > 0
    assert status.books.dropped.get("already fused", 0) < 0.1 * status.books.dropped["overload"]
    assert status.positions > 0
    assert figures.central_rss_mb < 600


def test_a_stuck_subscriber_costs_the_others_nothing(local, load):
    server = local.start_server()
    with grpc.insecure_channel(str(server.address), [("grpc.http2.bdp_probe", 0)]) as channel:
        stuck = LocationsStub(channel).Subscribe(pb.Subscription(late=True), timeout=90)
        next(stuck)
        figures = load(20_000).measure(server, 8)
        (status,) = Client(server.address).status()
        assert (skipped := status.unsent["subscribers"])
        assert next(batch.missed for batch in stuck if batch.missed) == skipped
    assert figures.central_lost == 20_000 * 8 - status.positions


def test_an_overloaded_agent_sheds_and_counts(local, recording):
    client = Client(local.start_server().address)
    agent = local.start_agent("0", "--backlog-s", 2)  # the missing ones are awaited for as long
    target, codec = local.targets()["0"].resolve()[1], Codec(60)
    with Recording(recording) as source:
        cir = next(source.chunks())[1].cir[:250, 0]
    windows = Windows(np.arange(250, dtype=np.uint32), np.zeros(250, np.int64), cir)
    sent, end_s = 0, time.monotonic() + 3
    with socket.socket(type=socket.SOCK_DGRAM) as fpga:
        while time.monotonic() < end_s:
            windows.window_start[:] = ticks = int(time.monotonic() * 101.875e6)
            fpga.sendto(codec.pack(windows, sent, ticks, MAX_BYTES)[0], target)
            sent += 1
        rss_mb = Meter(agent).rss_mb()
        time.sleep(0.5)  # for the socket to have room for a last datagram, which shows any gap
        fpga.sendto(codec.pack(windows[:0], sent, ticks)[0], target)
    time.sleep(1.2)
    (status,) = assert_books_balance(client)
    health = status.receivers[0].agent
    assert health.books.received + 250 * health.lost_datagrams == 250 * sent
    assert status.books.received > 0 < health.books.dropped["overload"]
    assert rss_mb < 200
