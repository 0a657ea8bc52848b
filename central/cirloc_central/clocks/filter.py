"""One Kalman filter over the clocks of all receivers. It does no I/O.

The link of a beacon's burst to a receiver says

    counter = time of sending + the path's delay + the receiver's clock + noise

Each clock has an offset, a rate and a change of rate against *site time*, in m, m/s and m/s^2.
The time of sending is unknown, and is eliminated from each burst. So only differences between
clocks are ever learned, and site time is just their average: no receiver is the master.

Receivers that beacons tie together, if only through neighbours, form a *group*.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cirloc_central.clocks.covariance import (
    Floats,
    JointCovariance,
    Rows,
    offset_noise,
    process_noise,
    transition,
)
from cirloc_central.clocks.paths import BeaconPaths
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase, unwrap

WANDER_GAIN, WANDER_LIMITS = 0.04, (0.001, 100.0)
"""How quickly each receiver's own multiple of WANDER is learned, and how far."""
FIRST_VARIANCE = np.array([100.0, 20e-6 * LIGHT_M_PER_S, 0.03e-6 * LIGHT_M_PER_S]) ** 2
LOST_VARIANCE = (200e-6 * LIGHT_M_PER_S) ** 2
"""A clock that may be so far off is forgotten. That takes over a minute without beacons."""
JUMP_M = 1000.0
"""No blocked path is so late: the counter has jumped."""
HOST_ERROR_S = 0.7
"""Nor does a steady counter disagree with the host's clock by so much."""
LATE_SIGMAS, EARLY_SIGMAS, REJECTED_SIGMAS = 2.0, 3.0, 5.0
"""Beyond the first two, a link counts for less. Beyond the last, it does not count."""
DOUBTED_STRIKES, JUMP_STRIKES, RESTART_STRIKES = 4, 6, 12
"""A rejected link is one strike, and a jump several. A link that fits clears them."""
SETTLED_BURSTS = 4
"""One more than it takes to fit offset, rate and change of rate, so that the fit is checked."""
RECENT_S = 5.0
CENTRING_S = 0.5
"""A group whose clocks have settled is centred no more often."""
STEERING_S = 200.0
"""Site time follows the host's clock this slowly, so that separate groups stay within some ms."""
NO_GROUP = -1


class Beacon(NamedTuple):
    """One burst of a reference tag."""

    tag: int  # an index into the site's reference tags
    host_s: float  # about when it came
    receiver: Rows  # [link], each at most once
    counter: NDArray[np.int64]  # [link], its t_CIR by that receiver's clock


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All clocks just after a beacon."""

    host_s: float
    site_time: int  # a counter
    counter: NDArray[np.int64]  # [receiver], what each read then, but for its offset
    state: Floats  # [receiver, 3]
    covariance: Floats  # [receiver, 3, 3], against its neighbours
    wander: Floats  # [receiver], a multiple of WANDER
    group: NDArray[np.int64]  # [receiver]
    trusted: NDArray[np.bool_]  # [receiver]


class ClockFilter:
    """Give it the beacons' bursts in the order of time."""

    def __init__(self, base: TimeBase, paths: BeaconPaths) -> None:
        count = paths.delay_m.shape[1]
        self.paths = paths
        self.heard_s = np.full(count, -np.inf)  # when each receiver's latest link counted
        self._base, self._tick_m = base, LIGHT_M_PER_S / base.rate_hz
        self._host_s, self._site_time = 0.0, 0
        self._counter, self._state = np.zeros(count, np.int64), np.zeros((count, 3))
        self._joint = JointCovariance(count)
        self._centred_s = np.zeros(count)
        self._local = np.zeros((count, 3, 3))
        self._group, self._groups = np.full(count, NO_GROUP), 0
        self._bursts, self._strikes = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self._wander, self._last_sigmas = np.ones(count), np.zeros(count)
        self._steering = np.zeros(count)  # what has been added to the rates, in m/s

    def add(self, beacon: Beacon) -> Snapshot:
        """`beacon` has two links or more."""
        group, elapsed, fits = self._place(beacon)
        self._predict(elapsed)
        self._host_s = beacon.host_s
        receiver = beacon.receiver
        ticks = unwrap(beacon.counter - self._counter[receiver], 0, self._base.bits)
        late_m = ticks * self._tick_m - self._state[receiver, 0]
        late_m -= self.paths.delay_m[beacon.tag, receiver]
        unsettled = (self._bursts[receiver] < SETTLED_BURSTS).any()
        if fits.sum() > 1:
            self._correct(beacon, receiver[fits], late_m[fits] - late_m[fits][0])
        self._forget(self._strikes >= RESTART_STRIKES)
        fits &= self._group[receiver] == group
        new = self._group[receiver] != group
        if new.any() and (fits.any() or new.all()):
            sent_m = float(np.median(late_m[fits])) if fits.any() else 0.0
            self._admit(beacon, new, group, sent_m)
        member = self._group == group
        if member.any() and (
            unsettled or self._centred_s[member].max() < self._host_s - CENTRING_S
        ):
            self._centre(member)
        return Snapshot(
            self._host_s,
            self._site_time,
            self._counter.copy(),
            self._state.copy(),
            self._local.copy(),
            self._wander.copy(),
            self._group.copy(),
            (self._bursts >= SETTLED_BURSTS) & (self._strikes < DOUBTED_STRIKES),
        )

    def _place(self, beacon: Beacon) -> tuple[int, int, NDArray[np.bool_]]:
        """The burst's group, the site time since the last one, and which links agree on that.

        Of several groups the largest wins, and the others' receivers will start again in it.
        """
        base, receiver = self._base, beacon.receiver
        host_elapsed_s = beacon.host_s - self._host_s
        groups = self._group[receiver]
        if (known := groups != NO_GROUP).any():
            sizes = (self._group == groups[:, None]).sum(axis=1) * known
            group = int(groups[np.lexsort((groups, -sizes))[0]])
            member = groups == group
            near = base.ticks(host_elapsed_s)
            own_s = unwrap(beacon.counter - self._counter[receiver], near, base.bits) / base.rate_hz
            offset, rate, change = self._state[receiver].T / LIGHT_M_PER_S
            elapsed_s = own_s - offset - rate * own_s - change * own_s**2 / 2
            # A host that was held up errs for all links alike, and restarted counters do not.
            credible = member & (np.abs(elapsed_s - host_elapsed_s) < HOST_ERROR_S)
            for among in (credible, member):
                middle_s, fits = self._agreeing(receiver, elapsed_s, among)
                if fits.sum() > 1:
                    break
            else:  # the only link that has not jumped carries site time on
                middle_s, fits = (
                    float(elapsed_s[credible.argmax()]),
                    credible & (credible.sum() == 1),
                )
            self._strikes[receiver[member & ~fits]] += JUMP_STRIKES
            if fits.any():
                return group, base.ticks(middle_s), fits
            self._forget(self._strikes >= RESTART_STRIKES)
            if (self._group[receiver] == group).any():
                return group, near, fits
        self._groups += 1
        now = base.ticks(beacon.host_s)
        elapsed = unwrap(now - self._site_time, base.ticks(host_elapsed_s), base.bits)
        return self._groups, elapsed, np.zeros(len(receiver), bool)

    def _agreeing(
        self, receiver: Rows, elapsed_s: Floats, among: NDArray[np.bool_]
    ) -> tuple[float, NDArray[np.bool_]]:
        """The median `elapsed_s` of the links that are `among`, and which of them are near it."""
        if not among.any():
            return 0.0, among
        middle_s = float(np.sort(elapsed_s[among])[among.sum() // 2])
        variance = self._joint.most_variance(middle_s)[receiver]
        variance += offset_noise(middle_s) * self._wander[receiver]
        allowed_m = JUMP_M + REJECTED_SIGMAS * np.sqrt(variance + variance[among].max())
        return middle_s, among & (np.abs(elapsed_s - middle_s) * LIGHT_M_PER_S < allowed_m)

    def _predict(self, elapsed: int) -> None:
        seconds = elapsed / self._base.rate_hz
        ahead, wander = transition(seconds), self._wander * (self._group != NO_GROUP)
        self._state = self._state @ ahead.T
        whole = np.rint(self._state[:, 0] / self._tick_m)
        self._state[:, 0] -= whole * self._tick_m
        step = elapsed & self._base.mask
        self._counter = (self._counter + step + whole.astype(np.int64)) & self._base.mask
        self._site_time = (self._site_time + step) & self._base.mask
        self._joint.predict(seconds, wander)
        self._local = ahead @ self._local @ ahead.T + process_noise(seconds) * wander[:, None, None]
        self._forget(self._joint.most_variance(0.0) > LOST_VARIANCE)

    def _correct(self, beacon: Beacon, receiver: Rows, late_m: Floats) -> None:
        known = self._group[receiver] != NO_GROUP
        if known.sum() < 2:
            return
        receiver, late_m = receiver[known], late_m[known]
        cross = self._joint.with_offsets(receiver)
        spread = cross[:, 0, receiver] + np.diag(self.paths.variance[beacon.tag, receiver])
        weight = np.linalg.inv(spread)
        pull = weight.sum(axis=1)
        weight -= np.outer(pull, pull / pull.sum())  # the time of sending is unknown
        surprise_m, variance, counted = _discount_outliers(weight, spread, late_m)

        gain = np.tensordot(weight.T, cross, 1)
        self._state += gain.T @ late_m
        # Joseph's form. The shorter one turns rounding in the gain into negative variances.
        self._joint.correct(gain, np.tensordot(spread.T, gain, 1) - 2 * cross)

        settled = self._bursts[receiver] >= SETTLED_BURSTS
        self.paths.learn(beacon.tag, receiver[settled], surprise_m[settled], variance[settled])
        # Surprises that keep their sign show a filter that is too slow for its crystal.
        sigmas = (surprise_m / np.sqrt(variance)).clip(-2, 2) * settled
        wander = self._wander[receiver] * np.exp(WANDER_GAIN * sigmas * self._last_sigmas[receiver])
        self._wander[receiver], self._last_sigmas[receiver] = wander.clip(*WANDER_LIMITS), sigmas
        self._strikes[receiver] = (self._strikes[receiver] + 1) * ~counted
        if len(good := receiver[counted]) > 1:
            self._bursts[good] += 1
            self.heard_s[good] = beacon.host_s
            self._compare(good)

    def _compare(self, receiver: Rows) -> None:
        """Note the covariance of these clocks against the average of those that have settled."""
        settled = receiver[self._bursts[receiver] >= SETTLED_BURSTS]
        if (count := len(settled)) > 1:
            self._local[settled] = self._joint.against_average(settled) * count / (count - 1)

    def _admit(self, beacon: Beacon, new: NDArray[np.bool_], group: int, sent_m: float) -> None:
        """Start the clocks of the `new` links from this burst."""
        receiver, members = beacon.receiver[new], self._group == group
        self._forget(receiver)
        self._group[receiver], self._counter[receiver] = group, beacon.counter[new]
        if members.any():
            self._steering[receiver] = self._steering[members][0]
            self._state[receiver, 1] = np.median(self._state[members, 1])
        self._state[receiver, 0] = -sent_m - self.paths.delay_m[beacon.tag, receiver]
        self._joint.start(receiver, FIRST_VARIANCE)
        self._local[receiver] = np.diag(FIRST_VARIANCE)

    def _forget(self, which: NDArray[np.bool_] | Rows) -> None:
        if len(receiver := np.arange(len(self._group))[which]):
            self._group[receiver] = NO_GROUP
            self._joint.start(receiver, 0.0)
            self._state[receiver] = self._steering[receiver] = self._local[receiver] = 0
            self._bursts[receiver] = self._strikes[receiver] = 0

    def _centre(self, member: NDArray[np.bool_]) -> None:
        """Make a group's site time the average of its known clocks, and steer it."""
        recent = self.heard_s > self._host_s - RECENT_S
        share = member * (1e-6 + recent * np.minimum(self._bursts, 2 * SETTLED_BURSTS) ** 4)
        self._joint.centre(member, share / share.sum())

        base, elapsed_s = self._base, abs(self._host_s - self._centred_s[member].max())
        ahead_s = unwrap(self._site_time - base.ticks(self._host_s), 0, base.bits) / base.rate_hz
        wanted = np.clip(ahead_s, -HOST_ERROR_S, HOST_ERROR_S) * LIGHT_M_PER_S / STEERING_S
        change = (wanted - self._steering) * member * min(1.0, 4 * elapsed_s / STEERING_S)
        self._steering += change
        self._state[:, 1] += change
        self._centred_s[member] = self._host_s


def _discount_outliers(
    weight: Floats, spread: Floats, late_m: Floats
) -> tuple[Floats, Floats, NDArray[np.bool_]]:
    """Lower the `weight` [link, link] of the links that the others contradict, the worst first.

    Their variance in the covariance `spread` [link, link] is raised to match.
    Gives how late each link is by the others, the variance of that, and whether it still counts.
    """
    variance = 1 / np.diag(weight)
    surprise_m, untouched = weight @ late_m * variance, np.ones(len(late_m), bool)
    counted = untouched.copy()
    for _ in late_m:
        if counted.sum() < 2:
            break
        variance[untouched] = 1 / np.diag(weight)[untouched]
        surprise_m[untouched] = (weight @ late_m * variance)[untouched]
        sigmas = surprise_m / np.sqrt(variance)
        excess = np.maximum(sigmas / LATE_SIGMAS, -sigmas / EARLY_SIGMAS) * untouched
        if excess[worst := excess.argmax()] <= 1:
            break
        untouched[worst], counted[worst] = False, abs(sigmas[worst]) < REJECTED_SIGMAS
        kept = counted[worst] / excess[worst] ** 2
        weight -= np.outer(weight[worst], weight[worst] * (1 - kept) * variance[worst])
        if kept:
            spread[worst, worst] += (1 / kept - 1) * variance[worst]
    return surprise_m, variance, counted & (counted.sum() > 1)
