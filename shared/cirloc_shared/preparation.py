"""From raw CIR windows to an encoder's input. Training and the edge both call this."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.columns import Cir
from cirloc_shared.site import Radio


@dataclass(frozen=True, slots=True)
class Preparation:
    """The settings, which travel with a model.

    `first_path` moves t_CIR to the first path and aligns the window on it; `timing` finds the same
    time and makes no features; `paper` leaves t_CIR at the window's start.
    """

    kind: Literal["first_path", "timing", "paper"] = "first_path"


@dataclass(frozen=True, slots=True)
class Prepared:
    features: NDArray[np.float32]  # [window, *Preparer.shape]
    shift_taps: NDArray[np.float32]  # [window], what to add to the window's start to get t_CIR
    usable: NDArray[np.bool_]  # [window], false where a window holds no signal


class Preparer:
    def __init__(self, settings: Preparation, radio: Radio) -> None:
        self.settings = settings
        self.shape: tuple[int, ...] = (0,)

    def __call__(self, cir: Cir) -> Prepared:
        """Prepare [window, tap, 2] taps of I and Q."""
        size = np.hypot(cir[..., 0], cir[..., 1], dtype=np.float32)
        peak = size.max(axis=1, keepdims=True)
        first = (size >= 0.3 * peak).argmax(axis=1).astype(np.float32)
        return Prepared(np.empty((len(cir), 0), np.float32), first, peak[:, 0] > 0)
