"""The promises of a live site, with free clocks."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from cirloc_central.clocks.live import LiveClocks
from tests.virtual.plan import DW1000, Fault, Plan, draw_free
from tests.virtual.site import simulate

FREE = Plan(radio=replace(DW1000, clocks="free"), period=0.05, blink=0.1, seconds=6)


@pytest.mark.parametrize("seed", [*range(12), 115, 144, 240, 256, 258])
def test_random_faults(seed):
    simulate(draw_free(seed))


def used_at_s(witness, receiver):
    """When the live positions were published that used this receiver."""
    first = (each[0] for each in witness.publications.values())
    return np.array([each.at_s for each in first if each.used[receiver] and not each.late])


def test_positions_come_soon_after_a_cold_start_and_after_a_restart():
    witness = simulate(replace(FREE, faults=(Fault("restart", 3, receivers=(2,)),)))
    at_s = used_at_s(witness, 2)
    assert at_s.min() < 1
    assert 3.2 < at_s[at_s > 3.1].min() < 4
    assert np.diff(np.sort(used_at_s(witness, 0))).max() < 0.3
    assert not witness.raised


def test_a_receiver_that_hears_no_beacon_is_left_out_and_named():
    fault = Fault("lost beacons", 2, 9, (4,))
    witness = simulate(replace(FREE, seconds=13, period=0.1, faults=(fault,)))
    at_s = used_at_s(witness, 4)
    assert not ((at_s > 3) & (at_s < 11)).any()
    assert (at_s > 12).any()
    assert witness.raised == {"unknown clock"}


def test_known_clocks_outlast_datagrams_that_are_held_up():
    """Two hosts then put each beacon near the time of the next."""
    fault = Fault("late datagrams", 2, 3, (0, 1), 0.19)
    witness = simulate(replace(FREE, deadline=1.0, faults=(fault,)))
    bursts = [burst for burst in witness.publications if 2 < witness.time_s(burst) < 5]
    assert np.mean([witness.publications[burst][0].used[:2] for burst in bursts]) > 0.8


def test_receivers_whose_links_are_seconds_behind_from_the_start_are_used():
    """Their beacons never come in time for the clocks to be followed through them."""
    stall = Fault("stall", 0.15, 7, (2, 3, 4, 5), variant="up")
    witness = simulate(replace(FREE, period=0.1, seconds=4, faults=(stall,)))
    assert not witness.dropped["unknown clock"]
    assert len(witness.publications) > 100


def test_slow_beacons_raise_an_alarm():
    assert "beacons" in simulate(replace(FREE, beacon=2.0, seconds=16, period=0.2)).raised


def test_a_backlog_needs_its_own_pass_over_the_beacons():
    outage = replace(FREE, period=0.1, seconds=9, faults=(Fault("server crash", 2, 5),))
    assert sum(each[0].late for each in simulate(outage).publications.values()) > 150
    only_live = patch.object(LiveClocks, "_gone_through", lambda self, *_: self._live)
    with only_live, pytest.raises(AssertionError, match="lost"):
        simulate(outage)
