import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cirloc_shared.site import Radio
from cirloc_shared.timebase import LIGHT_M_PER_S, RadioClock, TimeBase, unwrap

RADIOS = [Radio(101.875e6, 101.875e6, 60), Radio(998.4e6, 128 * 499.2e6, 96, counter_bits=40)]
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(-(2**61), 2**61), st.integers(8, 56), st.floats(-0.499, 0.499))
def test_unwrap_recovers_any_time_within_half_a_wrap(time, bits, error):
    counter, near = time % 2**bits, time + int(error * 2**bits)
    assert unwrap(counter, near, bits) == time
    assert unwrap(np.array([counter]), near, bits)[0] == time


@seeded
@given(st.sampled_from(RADIOS), st.integers(-(2**63), 2**63 - 10**6) | st.just(2**40 - 100))
def test_differences_do_not_depend_on_the_clock(radio, origin):
    base, ticks = TimeBase.of(radio), np.array([[0, 150, 700, 9]])
    t_cir = base.counter(origin + ticks, np.float32([[0, 0, 0.25, 0]]))
    metres = base.relative_m(t_cir, np.array([[True, True, True, False]]), np.zeros(4))
    seconds = np.array([-150, 0, 550, 0]) / radio.tick_rate_hz
    seconds[2] += 0.25 / radio.sample_rate_hz
    assert metres[0] == pytest.approx(seconds * LIGHT_M_PER_S, abs=0.005)
    assert 1 / base.rate_hz <= 32e-12


@seeded
@given(st.floats(0, 1e6), st.floats(-8, 8))
def test_the_host_clock_counts_wraps_through_any_gap(gap_s, host_error_s):
    base = TimeBase.of(RADIOS[1])
    then = 12345 + base.ticks(gap_s)
    clock = RadioClock(base, 12345, 0)
    assert clock.unwrap(then & base.mask, round((gap_s + host_error_s) * 1e9)) == then
