"""What the assembler asks of a head, and what it makes of the answer."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cirloc_central.joining.burst_log import BurstIds
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import REFUSALS, Bursts, Columns, Fixes

REASONS = (*REFUSALS, "reference tag", "no model")
"""Why a burst has no position. No further record can change the last two."""
REFERENCE_TAG, NO_MODEL = range(len(REFUSALS), len(REASONS))


class Located(NamedTuple):
    reason: NDArray[np.uint8]  # [burst], an index into REASONS
    bursts: Bursts  # those that are LOCATED, with the links that were used
    fixes: Fixes | None  # of those


class Locator(Protocol):
    """The head of one set of encoders."""

    manifest: Manifest
    names: tuple[str, ...]
    index: dict[str, int]
    neighbours: NDArray[np.int16]  # [receiver, any]: those that may hear what it hears

    def locate(self, bursts: Bursts, working: float | None) -> Located:
        """`working` is the share of the receivers that keep up; None after a burst's first try."""


@dataclass(frozen=True, slots=True)
class Fused(Columns):
    """Located bursts, in the order of time."""

    bursts: Bursts
    fixes: Fixes
    start: NDArray[np.int64]  # [burst], site time
    ids: BurstIds  # with times on the server's clock
    in_doubt: NDArray[np.bool_]  # [burst]
    late: NDArray[np.bool_]  # [burst]
