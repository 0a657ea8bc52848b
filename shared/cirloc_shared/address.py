"""HOST:PORT, as users type it."""

import ipaddress
import socket
from dataclasses import dataclass

from cirloc_shared.errors import CirlocError

DEFAULT_SERVER = "127.0.0.1:50051"


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read HOST:PORT or [IPv6]:PORT. A port alone means loopback."""
        host, _, port = text.strip().rpartition(":")
        if not (port.isdecimal() and len(port) <= 5 and int(port) < 65536) or "/" in host:
            raise CirlocError(f"{text!r} is not HOST:PORT, such as {DEFAULT_SERVER}")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def resolve(self) -> tuple[socket.AddressFamily, tuple[str, int]]:
        """The socket family and numeric address, IPv4 if there is a choice."""
        try:
            family, *_, found = min(socket.getaddrinfo(self.host, self.port))
        except (OSError, UnicodeError) as error:
            raise CirlocError(f"cannot resolve {self.host!r}: {error}") from error
        return family, (str(found[0]), self.port)
