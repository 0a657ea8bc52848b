"""Finds the sender in an IEEE 802.15.4 frame."""

from cirloc_shared import tag_addresses

_ADDRESS_BYTES = (0, 1, 2, 8)  # by addressing mode
_PAN_BYTES = 2
_LAST_GENERAL_TYPE, _MULTIPURPOSE_TYPE = 3, 5  # beacon, data, acknowledgement and command; blink
_DECAWAVE_BLINKS = (b"\x56", b"\x57")  # not in the standard, but laid out as its blink is
_UNASSIGNED = (b"\xff\xff", b"\xff\xfe")


def sender(frame: bytes) -> str | None:
    """The source address, or None if the frame has none of 16 or 64 bits."""
    control = int.from_bytes(frame[:2], "little")
    if frame.startswith(_DECAWAVE_BLINKS):
        start, size = 2, 8
    elif control & 7 <= _LAST_GENERAL_TYPE:
        start, size = _in_general_frame(control)
    elif control & 7 == _MULTIPURPOSE_TYPE:
        start, size = _in_multipurpose_frame(control)
    else:
        return None
    octets = frame[start : start + size][::-1]
    if size < 2 or len(octets) < size or octets in _UNASSIGNED:
        return None
    return tag_addresses.from_bytes(octets)


def _in_general_frame(control: int) -> tuple[int, int]:
    """Where the source address starts, and its size, in bytes."""
    destination, source = _ADDRESS_BYTES[control >> 10 & 3], _ADDRESS_BYTES[control >> 14 & 3]
    compressed, of_2015 = control >> 6 & 1, control >> 12 & 3 == 2
    sequence = 0 if of_2015 and control >> 8 & 1 else 1
    one_pan_at_most = not destination or (of_2015 and destination == source == 8)
    pans = (1 if one_pan_at_most else 2) - compressed
    return 2 + sequence + pans * _PAN_BYTES + destination, source


def _in_multipurpose_frame(control: int) -> tuple[int, int]:
    """The same. A blink is such a frame with one byte of control and no destination."""
    destination, source = _ADDRESS_BYTES[control >> 4 & 3], _ADDRESS_BYTES[control >> 6 & 3]
    if not control >> 3 & 1:
        return 2 + destination, source
    pans, sequence = control >> 8 & 1, 0 if control >> 10 & 1 else 1
    return 2 + sequence + pans * _PAN_BYTES + destination, source
