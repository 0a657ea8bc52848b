"""Where a board with Decawave's `listener` firmware is found, as users type it."""

import re
from dataclasses import dataclass

from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from cirloc_shared.hosts import is_host

BAUDS = (9600, 19200, 38400, 57600, 115200, 230400, 460800, 921600, 1000000, 2000000, 3000000)
DEFAULT_BAUD = 115200
MOST_DELAY_MS = 250
"""How long a frame may wait in a board for its turn: some ten lines at the default baud rate."""


@dataclass(frozen=True, slots=True)
class SerialPort:
    device: str
    baud: int = DEFAULT_BAUD

    def __str__(self) -> str:
        return f"{self.device} at {self.baud} baud"


def parse_source(text: str) -> SerialPort | Address:
    """Read listener:/DEVICE, listener:/DEVICE@BAUD, or listener:HOST:PORT for UDP."""
    found = re.fullmatch(r"listener:(/[^@]+)(?:@([0-9]{1,9}))?", text)
    if found and text.isprintable():
        if (baud := int(found[2] or DEFAULT_BAUD)) not in BAUDS:
            raise CirlocError(f"the baud rate {baud} is none of {', '.join(map(str, BAUDS))}")
        return SerialPort(found[1], baud)
    found = re.fullmatch(r"listener:((?:[^/]+:)?[0-9]+)", text)
    if found and is_host((address := Address.parse(found[1])).host):
        return address
    raise CirlocError(
        f"{text!r} is not a source such as listener:/dev/ttyACM0, listener:/dev/ttyACM0@460800 "
        "or listener:0.0.0.0:8787"
    )
