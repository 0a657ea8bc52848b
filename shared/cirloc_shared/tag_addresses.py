"""Tags' IEEE 802.15.4 addresses, and the ids of 32 bits that stand for them.

An address is kept as users see it: "0x1A2B" if it is short, or "04:02:C1:86:CF:B2:04:92".
"""

import re
import zlib
from collections.abc import Mapping

from cirloc_shared.errors import CirlocError

MAX_ADDRESSES = 16_384
"""An agent or a server knows the addresses of so many tags: those that were heard last."""
RETELL_NS = 30_000_000_000
"""How often an agent tells the server again of an address that it still hears."""
SHORT_IDS = 1 << 16

_SHORT = re.compile(r"0x([0-9a-f]{1,4})", re.IGNORECASE)
_LONG = re.compile(r"(?:0x)?((?:[0-9a-f]{2}[:-]?){7}[0-9a-f]{2})", re.IGNORECASE)


def from_bytes(octets: bytes) -> str:
    """The address of 2 or 8 bytes, the highest first."""
    return f"0x{octets.hex().upper()}" if len(octets) == 2 else octets.hex(":").upper()


def parse(text: str) -> str:
    """The usual spelling of an address that a user has typed."""
    return from_bytes(_to_bytes(text))


def tag_id(address: str) -> int:
    """A short address is its own id. A long one's is its CRC-32, moved clear of the short ones.

    Histories hold these ids, so the rule can never change. A CRC differs for addresses that
    differ only in their last four bytes, as a batch of tags from one maker does.
    """
    octets = _to_bytes(address)
    if len(octets) == 2:
        return int.from_bytes(octets)
    crc = zlib.crc32(octets)
    return crc if crc >= SHORT_IDS else crc + SHORT_IDS


def address_of(tag: int, listed: Mapping[int, str]) -> str | None:
    """`listed` are a site's, by id. Where a site has any, a small id is a short address."""
    return listed.get(tag, from_bytes(tag.to_bytes(2)) if listed and tag < SHORT_IDS else None)


def _to_bytes(text: str) -> bytes:
    if found := _SHORT.fullmatch(text.strip()) or _LONG.fullmatch(text.strip()):
        return bytes.fromhex(re.sub("[:-]", "", found[1]).zfill(4))
    raise CirlocError(f"{text!r:.60} is not an address such as 0x1A2B or 04:02:C1:86:CF:B2:04:92")
