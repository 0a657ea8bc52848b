"""Lines from a serial port whose cable may be pulled at any time."""

import fcntl
import logging
import os
import select
import termios
import time
import tty
from collections import Counter

from cirloc_shared.errors import CirlocError
from cirloc_shared.listener_port import SerialPort

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 1 << 16


class SerialLines:
    """A device that is not there yet is waited for. Any other failure at the start is an error."""

    def __init__(self, port: SerialPort) -> None:
        self.address = port
        self._file: int | None = None
        self._unfinished = b""
        try:
            self._file = _open(port)
        except FileNotFoundError:
            log.warning("%s is not plugged in; waiting for it", port.device)
        except BlockingIOError as error:
            raise CirlocError(f"another program is reading {port.device}") from error
        except PermissionError as error:
            raise CirlocError(f"cannot open {port.device}: join the group `dialout`") from error
        except termios.error as error:
            raise CirlocError(
                f"{port.device} is no serial port; `cirloc import listener` reads logs"
            ) from error

    def read(self, timeout_s: float) -> tuple[list[bytes], Counter[str]]:
        """The lines that have been finished, and the count of mishaps."""
        if self._file is None:
            time.sleep(timeout_s)
            self._reopen()
            return [], Counter()
        if not select.select([self._file], [], [], timeout_s)[0]:
            return [], Counter()
        try:
            data = os.read(self._file, MAX_LINE_BYTES)
        except BlockingIOError:
            return [], Counter()
        except OSError:
            data = b""
        if not data:
            log.warning("%s is unplugged; waiting for it", self.address.device)
            self.close()
            rest, self._unfinished = self._unfinished, b""
            return [rest] if rest else [], Counter(unplugged=1)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > MAX_LINE_BYTES:  # noise, as at a wrong baud rate
            lines, self._unfinished = [*lines, self._unfinished], b""
        return lines, Counter()

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _reopen(self) -> None:
        try:
            self._file = _open(self.address)
        except (OSError, termios.error):
            return
        log.info("%s is plugged in", self.address.device)


def _open(port: SerialPort) -> int:
    file = os.open(port.device, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
    try:
        # Two readers would each get some of the bytes.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        tty.setraw(file, termios.TCSANOW)
        settings = termios.tcgetattr(file)
        settings[tty.CFLAG] |= termios.CLOCAL | termios.CREAD
        settings[tty.ISPEED] = settings[tty.OSPEED] = getattr(termios, f"B{port.baud}")
        termios.tcsetattr(file, termios.TCSANOW, settings)
        termios.tcflush(file, termios.TCIOFLUSH)  # old lines would pass for new ones
    except BaseException:
        os.close(file)
        raise
    return file
