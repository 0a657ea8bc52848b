"""How clocks wander, and the covariance of all their states. It does no I/O.

With hundreds of receivers, each pass over that matrix takes longer than all else that a beacon
needs. So it is kept as of an earlier moment, and its corrections are added many at a time:

    covariance = F (matrix + left^T right) F^T, where F = transition(lag)
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]

WANDER = np.array([1e-3, 2.0, 1.0])
"""What a second adds to the variance of a usual crystal's offset, rate and change of rate."""
MOST_WAITING = 96
"""The corrections of so many links are added together."""


def transition(seconds: float) -> Floats:
    return np.array([[1, seconds, seconds**2 / 2], [0, 1, seconds], [0, 0, 1]])


def process_noise(seconds: float) -> Floats:
    """[3, 3] what WANDER adds to a clock's covariance in that time."""
    t, (_, walk, bend) = abs(seconds), WANDER
    offset_rate = walk * t**2 / 2 + bend * t**4 / 8
    return np.array(
        [
            [offset_noise(t), offset_rate, bend * t**3 / 6],
            [offset_rate, walk * t + bend * t**3 / 3, bend * t**2 / 2],
            [bend * t**3 / 6, bend * t**2 / 2, bend * t],
        ]
    )


def offset_noise(seconds: Floats | float) -> Floats:
    t = np.abs(seconds)
    return np.asarray(WANDER[0] * t + WANDER[1] * t**3 / 3 + WANDER[2] * t**5 / 20)


class JointCovariance:
    """Of each receiver's offset, rate and change of rate, in that order on an axis `state`."""

    def __init__(self, count: int) -> None:
        self._matrix, self._lag_s = np.zeros((3, count, 3, count)), 0.0
        self._left = self._right = np.zeros((0, 3, count))  # [link, state, receiver]

    def predict(self, seconds: float, wander: Floats) -> None:
        """`wander` [receiver] is a multiple of WANDER."""
        self._lag_s += seconds
        back = transition(-self._lag_s)
        self._own()[:] += (back @ process_noise(seconds) @ back.T)[..., None] * wander

    def correct(self, left: Floats, right: Floats) -> None:
        """Add left^T right. Both are [link, state, receiver]."""
        back = transition(-self._lag_s)
        self._left = np.concatenate([self._left, back @ left])
        self._right = np.concatenate([self._right, back @ right])
        if len(self._left) >= MOST_WAITING:
            self._add_waiting()

    def most_variance(self, after_s: float) -> Floats:
        """[receiver] that of each offset so much later, without new noise or late corrections."""
        ahead = transition(self._lag_s + after_s)[0]
        return np.asarray(ahead @ (ahead @ self._own()))

    def with_offsets(self, receiver: Rows) -> Floats:
        """[link, state, receiver] that of these receivers' offsets with every state."""
        ahead = transition(self._lag_s)
        rows = np.tensordot(ahead[0], self._matrix[:, receiver], 1)
        rows += np.tensordot((ahead[0] @ self._left[..., receiver]).T, self._right, 1)
        return np.asarray(ahead @ rows)

    def against_average(self, receiver: Rows) -> Floats:
        """[link, state, state] that of each of these receivers, less their average."""
        left, right, ahead = (
            self._left[..., receiver],
            self._right[..., receiver],
            transition(self._lag_s),
        )
        among = self._matrix.transpose(1, 3, 0, 2)[receiver[:, None], receiver]
        among += np.tensordot(left, right, (0, 0)).transpose(1, 3, 0, 2)
        among -= among.mean(axis=0)
        return np.asarray(ahead @ (np.einsum("rrij->rij", among) - among.mean(axis=1)) @ ahead.T)

    def start(self, receiver: Rows, variance: Floats | float) -> None:
        """Make these clocks independent of all others, with this [state] variance."""
        self._catch_up()
        self._matrix[:, receiver] = self._matrix[..., receiver] = 0
        self._matrix[:, receiver, :, receiver] = np.eye(3) * variance

    def centre(self, member: NDArray[np.bool_], share: Floats) -> None:
        """Measure the `member` clocks against their average, in which each has its `share`."""
        self._catch_up()
        matrix = self._matrix
        matrix -= (matrix @ share)[..., None] * member
        matrix -= np.einsum("irjs,r->ijs", matrix, share)[:, None] * member[:, None, None]

    def _own(self) -> Floats:
        """[state, state, receiver], a view of each receiver's own part of the matrix."""
        own: Floats = np.einsum("irjr->ijr", self._matrix)
        return own

    def _add_waiting(self) -> None:
        self._matrix += np.tensordot(self._left, self._right, (0, 0))
        self._left, self._right = self._left[:0], self._right[:0]

    def _catch_up(self) -> None:
        if self._lag_s or len(self._left):
            self._add_waiting()
            ahead = transition(self._lag_s)
            matrix = ahead @ np.tensordot(ahead, self._matrix, 1)
            self._matrix, self._lag_s = (matrix + matrix.transpose(2, 3, 0, 1)) / 2, 0.0
