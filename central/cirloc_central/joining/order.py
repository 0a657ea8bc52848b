"""Sorts by time in plain numpy, for the parts that must start without Numba, as the client does."""

import numpy as np
from numpy.typing import NDArray

FAR = int(np.iinfo(np.int64).max) // 2
"""The watermark of a receiver that is not waited for; -FAR is that of one yet to report."""


def stable_order(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """`np.argsort(keys, kind="stable")` for keys that are not negative.

    A plain sort is several times as fast, so each key takes its index along in its lowest bits.
    """
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)) >> (63 - bits):
        return np.argsort(keys, kind="stable")
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def by_tag_and_time(
    tag: NDArray[np.uint32], time: NDArray[np.int64], gate: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The order that sorts by tag, then time, and which sorted entries open a burst."""
    order = stable_order(time - time.min(initial=FAR))
    order = order[stable_order(tag[order].astype(np.int64))]
    tag, time = tag[order], time[order]
    opens = np.ones(len(tag), bool)
    opens[1:] = (tag[1:] != tag[:-1]) | (time[1:] - time[:-1] > gate)
    return order, opens
