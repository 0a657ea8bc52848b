"""How many messages a site sends, and how long its bursts wait, with heartbeats every 5 ms."""

from unittest.mock import patch

import numpy as np
import pytest

from cirloc_central.joining.pacer import SLOWEST_NS, USUAL_NS, Pacer
from cirloc_central.session import Session
from cirloc_shared.wire import LEAST_PERIOD_NS
from tests.virtual.plan import Fault, Plan
from tests.virtual.site import simulate

FEW_TAGS = Plan(period=0.005, seconds=4, tags=2, deadline=1.0, latency=0.001)


def waits_s(witness):
    """Of the bursts that were located at their first try."""
    first = {burst: each[0] for burst, each in witness.publications.items()}
    assert min(each.used.sum() for each in first.values()) < FEW_TAGS.receivers
    return np.array([each.at_s - witness.time_s(burst) for burst, each in first.items()])


def test_agents_without_tags_send_next_to_nothing():
    witness = simulate(Plan(period=0.005, seconds=5, faults=(Fault("no tags", 1, 3),)))
    batches = np.count_nonzero(np.abs(np.array(witness.batches_s) - 2.7) < 1)
    assert 2 <= batches / 2 / FEW_TAGS.receivers <= 3
    assert not witness.raised


def test_a_resting_agent_that_missed_a_burst_is_asked_and_not_waited_for():
    assert waits_s(simulate(FEW_TAGS)).max() < 0.06
    with patch.object(Session, "ask", lambda _: None):
        assert waits_s(simulate(FEW_TAGS)).max() > 0.1


def periods_ns(lags_ms, receivers=12, positions=0, cpu_shares=None):
    pacer, periods = Pacer(receivers), []
    for update, lag_ms in enumerate(lags_ms, 1):
        cpu_share = cpu_shares[update - 1] if cpu_shares else 0
        pacer.update(receivers, update * positions, lag_ms * 10**6, cpu_share)
        periods.append(pacer.period_ns)
    return periods


def test_a_server_that_falls_behind_slows_the_agents_until_it_has_caught_up():
    periods = periods_ns([1] * 4 + [300] * 6 + [1] * 16)
    assert (periods[3], periods[9], periods[-1]) == (USUAL_NS, SLOWEST_NS, USUAL_NS)


def test_a_busy_processor_doubles_the_period_once_and_it_does_not_swing():
    periods = periods_ns([1] * 30, cpu_shares=[0.9] * 10 + [0.5] * 10 + [0.2] * 10)
    assert set(periods[1:20]) == {2 * USUAL_NS} == {2 * periods[-1]}


def test_one_pause_or_a_long_network_leaves_the_period():
    assert set(periods_ns([1, 1, 900, 1, 1])) == {USUAL_NS} == {periods_ns([60] * 200)[-1]}


@pytest.mark.parametrize(
    ("receivers", "positions", "period_ns"), [(12, 25_000, LEAST_PERIOD_NS), (200, 0, 28 * 10**6)]
)
def test_the_period_suits_the_site(receivers, positions, period_ns):
    assert periods_ns([1] * 5, receivers, positions)[-1] == period_ns
