import socket
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from cirloc_edge import sources
from cirloc_edge.sources import UdpSource
from cirloc_shared.address import Address
from cirloc_shared.columns import Windows
from cirloc_shared.datagram import Codec
from cirloc_shared.errors import CirlocError

ONE = Windows(np.ones(1, np.uint32), np.ones(1, np.int64), np.ones((1, 8, 2), np.int16))


def send(source, sender, *sequences, windows=ONE):
    with socket.socket(type=socket.SOCK_DGRAM) as fpga:
        fpga.bind((sender, 0))
        for sequence in sequences:
            (datagram,) = Codec(8).pack(windows, sequence, 100 + sequence)
            fpga.sendto(datagram, ("127.0.0.1", source.address.port))


@pytest.mark.parametrize("listen", ["127.0.0.1", "::"])
def test_only_the_fpga_is_heard_and_gaps_are_counted_across_the_wrap(listen):
    with closing(UdpSource(Address(listen, 0), 8, "127.0.0.2")) as source:
        send(source, "127.0.0.3", 77)
        send(source, "127.0.0.2", 2**32 - 2, 2**32 - 1, 3)
        reading = source.read(1)
        assert (len(reading.windows), reading.lost_datagrams) == (3, 3)
        assert reading.bad_datagrams == {"address": 1}
        assert source.read(0) is None


def test_held_heartbeats_are_counted_and_never_passed_off_as_fresh():
    with closing(UdpSource(Address("127.0.0.1", 0), 8)) as source:
        for sequence in range(3):
            send(source, "127.0.0.1", sequence, windows=ONE[:0])
            assert source.hold_heartbeats(1)
        assert not source.hold_heartbeats(0)
        assert source.read(0) is None
        send(source, "127.0.0.1", 3)
        assert not source.hold_heartbeats(1)
        reading = source.read(0)
        assert (len(reading.windows), reading.datagrams, reading.watermark) == (1, 4, 103)


def test_a_straggler_waits_for_a_newer_watermark(monkeypatch):
    monkeypatch.setattr(sources, "STRAGGLER_S", 10)
    with closing(UdpSource(Address("127.0.0.1", 0), 8)) as source:
        send(source, "127.0.0.1", 50)
        assert source.read(1).watermark == 150
        send(source, "127.0.0.1", 7)
        threading.Timer(0.05, send, [source, "127.0.0.1", 51]).start()
        reading = source.read(1)
        assert (len(reading.windows), reading.watermark) == (2, 151)


def test_an_open_port_needs_the_address_of_the_fpga():
    with pytest.raises(CirlocError, match="--fpga"):
        UdpSource(Address("0.0.0.0", 0), 8)
    with pytest.raises(CirlocError, match="must listen on IPv6"):
        UdpSource(Address("127.0.0.1", 0), 8, "::1")


@pytest.mark.parametrize("lacking", [0, 1024])
def test_any_buffer_smaller_than_the_wanted_one_is_reported(lacking, monkeypatch, caplog):
    most = int(Path("/proc/sys/net/core/rmem_max").read_text())
    monkeypatch.setattr(sources, "BUFFER_BYTES", most + lacking)
    UdpSource(Address("127.0.0.1", 0), 8).close()
    assert (f"holds only {most >> 10} kB" in caplog.text) == bool(lacking)
