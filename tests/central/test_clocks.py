"""The clock filter, on made-up arrivals from simulated crystals."""

import numpy as np
import pytest

from cirloc_central.clocks.covariance import JointCovariance, process_noise, transition
from cirloc_central.clocks.doubt import with_doubt
from cirloc_central.clocks.filter import Beacon
from cirloc_central.clocks.history import ClockHistory
from cirloc_central.clocks.paths import BeaconPaths
from cirloc_shared.columns import Fixes, LinkFits
from cirloc_shared.site import Radio, Receiver, ReferenceTag, Site
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase, unwrap
from cirloc_training.simulator import Crystals
from cirloc_training.simulator.crystals import FreeClocks

RADIO = Radio(998.4e6, 63.8976e9, 16, 40, clocks="free")
BASE = TimeBase.of(RADIO)
NOISE_M = 0.03


class World:
    """`hears` [beacon, receiver] says who hears whom. The hosts' clocks err by milliseconds."""

    def __init__(self, hears, seed=0, wander=1.0):
        self.hears, self.random = hears, np.random.default_rng(seed)
        beacons, count = hears.shape
        self.clocks = FreeClocks(Crystals(wander=wander), count, 40, self.random)
        receivers = tuple(Receiver(str(r)) for r in range(count))
        site = Site(RADIO, receivers, tuple(ReferenceTag(b, (b, 0, 0)) for b in range(beacons)))
        self.delay_m = self.random.uniform(0, 40, hears.shape)
        self.history = ClockHistory(BASE, BeaconPaths(site, self.delay_m))
        self.steps = []  # (time, receiver, seconds)

    def counters(self, time_s, receiver, late_m=0.0):
        ahead_s = self.clocks.ahead_s(receiver, time_s) + late_m / LIGHT_M_PER_S
        for when_s, which, step_s in self.steps:
            ahead_s = ahead_s + step_s * (np.isin(receiver, which) & (time_s >= when_s))
        ticks = np.rint((time_s + ahead_s) * BASE.rate_hz).astype(np.int64)
        return (ticks + self.clocks.origin[receiver]) & BASE.mask

    def send(self, since_s, until_s, rate_hz=5.0):
        count, random = len(self.hears), self.random
        for turn in range(round(since_s * rate_hz * count), round(until_s * rate_hz * count)):
            tag, time_s = turn % count, np.array((turn + random.random() / 2) / rate_hz / count)
            receiver = np.flatnonzero(self.hears[tag] & (random.random(self.hears.shape[1]) > 0.02))
            late_m = self.delay_m[tag, receiver] + random.normal(0, NOISE_M, len(receiver))
            if len(receiver) > 1:
                counter = self.counters(time_s, receiver, late_m)
                self.history.add(Beacon(tag, time_s + random.normal(0, 0.002), receiver, counter))

    def errors_m(self, since_s, until_s, receivers=None):
        """[burst, receiver] for bursts that reach all at once, NaN if unknown; and their doubts."""
        time_s = np.arange(since_s, until_s, 0.013)
        receivers = np.arange(self.hears.shape[1]) if receivers is None else receivers
        receiver = np.tile(receivers, (len(time_s), 1))
        counter = self.counters(time_s[:, None], receiver)
        host_s = time_s + np.random.default_rng(0).normal(0, 0.002, len(time_s))
        timed = self.history(host_s, receiver, counter, receiver >= 0)
        first = np.take_along_axis(timed.t_cir, timed.known.argmax(axis=1)[:, None], 1)
        error_m = unwrap(timed.t_cir - first, 0, BASE.bits) / BASE.rate_hz * LIGHT_M_PER_S
        middle_m = np.ma.median(np.ma.array(error_m, mask=~timed.known), axis=1).filled(0)
        return np.where(timed.known, error_m - middle_m[:, None], np.nan), timed.doubt_m


def hall(**options):
    return World(np.ones((4, 8), bool), **options)


def rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize(("wander", "rate_hz"), [(1, 5), (1, 1), (0.1, 1), (5, 10)])
def test_the_doubt_is_about_the_error_through_wraps(wander, rate_hz):
    world = hall(wander=wander)
    world.send(0, 200 / rate_hz, rate_hz)
    error_m, doubt_m = world.errors_m(150 / rate_hz, 200 / rate_hz)
    assert np.isfinite(error_m).mean() > 0.98
    known = np.isfinite(error_m)
    assert 0.6 < rms(error_m[known] / doubt_m[known]) < 1.3


def test_later_beacons_change_nothing():
    world = hall()
    world.send(0, 3)
    before = world.errors_m(1, 2.95)
    world.send(3, 4)
    np.testing.assert_array_equal(world.errors_m(1, 2.95), before)
    assert rms(before[0]) < 0.07


def test_five_halls_are_tied_through_their_neighbours():
    """Each hall has two beacons and six receivers. One receiver of the next hall hears one."""
    hears = np.arange(10)[:, None] // 2 == np.arange(30) // 6
    hears[[1, 3, 5, 7], [6, 12, 18, 24]] = True
    world = World(hears)
    world.send(0, 10)
    halls = np.arange(30).reshape(5, 6)
    doorway, ends = np.arange(3, 9), np.array([1, 2, 28, 29])
    for receivers in (*halls, doorway, ends):
        error_m, _ = world.errors_m(1, 10, receivers)
        assert np.isfinite(error_m).mean() > 0.99
        assert rms(error_m[np.isfinite(error_m)]) < 0.1


def test_halls_that_share_no_beacon_are_never_mixed():
    world = World(np.arange(4)[:, None] // 2 == np.arange(9) // 5)
    world.send(0, 5)
    assert rms(world.errors_m(1, 5, np.arange(5, 9))[0]) < 0.1
    known = np.isfinite(world.errors_m(1, 5)[0])
    assert not (known[:, :5].any(axis=1) & known[:, 5:].any(axis=1)).any()


@pytest.mark.parametrize("late_m", [0.15, 0.5, 3, 30])
def test_a_blocked_path_is_no_clock_error(late_m):
    world = hall()
    world.send(0, 5)
    world.delay_m[1, :3] += late_m
    world.send(5, 30)
    error_m, _ = world.errors_m(5, 30)
    assert rms(error_m[:, :3]) < 0.09
    assert abs(error_m[-400:, :3].mean()) < 0.04


def test_any_beacon_and_any_receiver_may_fail():
    world = hall()
    world.send(0, 3)
    world.hears[0] = world.hears[:, 0] = False
    world.send(3, 10)
    error_m, _ = world.errors_m(4, 10)
    assert np.isnan(error_m[:, 0]).all()
    assert rms(error_m[:, 1:]) < 0.1


@pytest.mark.parametrize("step_s", [7.0, 0.05, 2e-5])
@pytest.mark.parametrize("which", [[0], [0, 1, 2, 3, 4], range(8)])
def test_a_restarted_receiver_is_left_out_until_it_is_known_again(which, step_s):
    world = hall()
    world.steps = [(3.02, receiver, step_s * (1 + receiver)) for receiver in which]
    world.send(0, 6)
    error_m, _ = world.errors_m(1, 6)
    assert np.nanmax(np.abs(error_m)) < 2
    assert np.isfinite(world.errors_m(4, 6)[0]).all()
    assert len(which) > 1 or rms(error_m[:, 1:]) < 0.07  # the others are not disturbed


def test_clocks_are_found_again_after_a_night_without_beacons():
    world = hall()
    world.send(0, 2)
    assert np.isnan(world.errors_m(10, 11)[0]).all()
    world.send(30_000, 30_003)
    assert rms(world.errors_m(30_001, 30_003)[0]) < 0.07


def test_the_doubt_widens_the_radius_as_the_geometry_says():
    """Four links at right angles: x and y each err by a link's doubt over the root of two."""
    slope = np.float32([[[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]]])
    ones = np.ones((1, 4), np.float32)
    links = LinkFits(np.int16([range(4)]), slope, 0 * ones, 0 * ones, 0 * ones, ones)
    fixes = Fixes(slope[:, 0], np.float32([0.1]), np.float32([0]), np.uint8([0]), links)
    widened = with_doubt(fixes, 0.5 * ones)
    assert widened.radius_m == pytest.approx(np.hypot(0.1, 1.8 * 0.5), rel=1e-4)
    assert widened.links.late_m == pytest.approx(0.5 * ones)
    assert widened.z_radius_m == 0


@pytest.mark.parametrize("seed", range(10))
def test_receivers_that_join_two_unsettled_ones_keep_their_variances_positive(seed):
    world = World(np.ones((2, 6), bool), seed)
    with np.errstate(invalid="raise"):
        world.hears[:, 2:] = False
        world.send(0, 0.2)
        world.hears[:] = True
        world.send(0.7, 3)
    assert rms(world.errors_m(2.8, 3)[0]) < 0.3


@pytest.mark.parametrize("seed", range(3))
def test_the_covariance_is_the_same_as_if_it_were_kept_up_to_date(seed):
    random, count = np.random.default_rng(seed), 9
    lazy, plain = JointCovariance(count), np.eye(3 * count)
    lazy.start(np.arange(count), 1.0)
    for _ in range(50):
        seconds, wander = random.uniform(0, 0.05), random.uniform(0, 2, count)
        ahead = np.kron(transition(seconds), np.eye(count))
        plain = ahead @ plain @ ahead.T + np.kron(process_noise(seconds), np.diag(wander))
        lazy.predict(seconds, wander)
        receiver = random.choice(count, 5, replace=False)
        cross = lazy.with_offsets(receiver)
        np.testing.assert_allclose(cross.reshape(5, -1), plain[receiver], atol=1e-9)
        gain = np.linalg.solve(plain[receiver][:, receiver] + np.eye(5), plain[receiver])
        plain -= gain.T @ plain[receiver]
        lazy.correct(gain.reshape(cross.shape), -cross)
    less_average = np.eye(count)[receiver] - np.isin(range(count), receiver) / 5
    blocks = plain.reshape(3, count, 3, count)
    expected = np.einsum("lr,irjs,ls->lij", less_average, blocks, less_average)
    np.testing.assert_allclose(lazy.against_average(receiver), expected, atol=1e-9)


def test_a_site_of_100_receivers_loses_nothing_by_keeping_fewer_snapshots():
    places, beacons = (
        grid.reshape(2, -1).T for grid in (np.mgrid[:10, :10], np.mgrid[0.5:10:2, 0.5:10:2])
    )
    world = World(np.linalg.norm(beacons[:, None] - places, axis=2) < 2.3)
    world.send(0, 1.5, 10)
    near = np.flatnonzero(np.linalg.norm(places - (4.7, 5.2), axis=1) < 2)
    assert rms(world.errors_m(1, 1.5, near)[0]) < 0.06
