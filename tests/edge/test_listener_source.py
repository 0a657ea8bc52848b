import socket
import termios
from collections import Counter
from contextlib import ExitStack, closing

import numpy as np
import pytest

from cirloc_edge.batcher import Batcher
from cirloc_edge.changeover import Changeover
from cirloc_edge.encoder import Encoder
from cirloc_edge.listener_source import ListenerSource
from cirloc_edge.pace import Pace
from cirloc_shared.address import Address
from cirloc_shared.budget import Budget
from cirloc_shared.bundle import Bundle
from cirloc_shared.capture import Capture, CaptureWriter
from cirloc_shared.datagram import Codec
from cirloc_shared.errors import CirlocError
from cirloc_shared.listener_port import SerialPort, parse_source
from cirloc_shared.timebase import TimeBase
from cirloc_training.simulator.scene import site_toml
from tests import boards
from tests.boards import BOOT, RADIO, Cable


def drain(source):
    """The starts of all windows that come, and the counts of all else."""
    starts, bad = [], Counter()
    for _ in range(6):
        if reading := source.read(0.02):
            starts += reading.windows.window_start.tolist()
            bad += reading.bad_datagrams
    return starts, bad


def test_a_serial_port_outlasts_boots_cut_lines_and_its_cable(tmp_path):
    heard, cable = boards.log("a")[:4], Cable(tmp_path / "ttyACM0")
    with ExitStack() as stack:
        stack.callback(cable.close)
        source = stack.enter_context(closing(ListenerSource(SerialPort(str(cable.path)), RADIO)))
        source.capture = capture = CaptureWriter(tmp_path / "captures", "a")
        stack.callback(capture.close)
        assert drain(source) == ([], {})
        cable.plug()
        drain(source)
        cable.send(f"{heard[0].line[50:]}\r\n{BOOT}\r\n{heard[1].line[:70]}")
        assert drain(source) == ([], {"cut line": 1, "message": 1})
        cable.send(f"{heard[1].line[70:]}\r\n{heard[2].line[:70]}")
        assert drain(source) == ([heard[1].window_start], {})
        cable.close()
        assert drain(source) == ([], {"cut line": 1, "unplugged": 1})
        cable.plug()
        drain(source)
        cable.send(heard[3].line + "\n")
        assert drain(source) == ([heard[3].window_start], {})
    kept = Codec(16).parse(each for _, block in Capture(capture.path) for each in block)
    assert kept.windows.window_start.tolist() == [heard[1].window_start, heard[3].window_start]


def test_lines_from_before_the_start_are_not_taken(tmp_path):
    with closing(Cable(tmp_path / "tty").plug()) as cable:
        cable.send("".join(f"{each.line}\n" for each in boards.log("a")[:30]))
        with closing(ListenerSource(SerialPort(str(cable.path)), RADIO)) as source:
            assert drain(source) == ([], {})


def test_a_port_gets_its_baud_rate_and_one_reader(tmp_path):
    port = parse_source(f"listener:{tmp_path}/tty@460800")
    with closing(Cable(tmp_path / "tty").plug()), closing(ListenerSource(port, RADIO)):
        with (tmp_path / "tty").open("rb") as same:
            assert termios.tcgetattr(same)[4] == termios.B460800
        with pytest.raises(CirlocError, match="another program"):
            ListenerSource(port, RADIO)
    (tmp_path / "log").touch()
    with pytest.raises(CirlocError, match="no serial port"):
        ListenerSource(SerialPort(str(tmp_path / "log")), RADIO)


@pytest.mark.parametrize("text", ["/dev/ttyACM0", "listener:ttyACM0", "listener:/dev/a@1234"])
def test_a_mistyped_source_is_refused(text):
    with pytest.raises(CirlocError, match=r"115200|is not a source"):
        parse_source(text)


def test_boards_that_broadcast_to_one_port_each_reach_their_own_agent():
    heard, everyone = boards.log("a")[:2], "127.255.255.255"
    with ExitStack() as stack:
        sources, listen = [], Address(everyone, 0)
        for board in ("127.0.0.2", "127.0.0.3"):
            sources.append(stack.enter_context(closing(ListenerSource(listen, RADIO, board))))
            listen = sources[0].address
        for board, each in zip(("127.0.0.2", "127.0.0.3"), heard, strict=True):
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                sender.bind((board, 0))
                for _ in range(2):
                    sender.sendto(each.line.encode(), (everyone, listen.port))
        assert list(map(drain, sources)) == [([each.window_start] * 2, {}) for each in heard]


def test_frames_that_queue_in_a_board_are_no_step_of_its_clock(tmp_path):
    (tmp_path / "site.toml").write_text(site_toml(boards.SITE))
    encoder = Encoder(Bundle.read(tmp_path / "site.toml"), "a")
    pace = Pace(TimeBase.of(RADIO), 1)
    batcher, batches, now_s = Batcher([Changeover(encoder, "a")], pace, Budget()), [], 0
    with (
        closing(Cable(tmp_path / "tty").plug()) as cable,
        closing(ListenerSource(SerialPort(str(cable.path)), RADIO)) as source,
    ):
        for each in boards.log("a"):
            cable.send(each.line + "\n")
            while not (reading := source.read(1)):
                pass
            held_s = 0.2 * (np.floor(each.time_s * 4) % 4 == 3)
            now_s = max(now_s + 0.002, each.time_s + held_s)
            batches += batcher(reading, round(now_s * 1e9) - 10**6, round(now_s * 1e9))[0].batches
    assert sum(len(batch.records) for batch in batches) > 300
    assert not any(batch.in_doubt for batch in batches)
