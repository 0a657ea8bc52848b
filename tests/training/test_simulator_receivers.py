"""Antennas, pulses, receivers and their faults, on one clear path."""

from dataclasses import replace

import numpy as np
import pytest

from cirloc_shared.site import Radio, Receiver
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.simulator import Antennas, Channel, Faults, Hardware, Scene, Simulator, Track
from cirloc_training.simulator.frontend import counts
from cirloc_training.simulator.pulses import PULSE_STEPS, pulse_table, receiver_filters

RADIO = Radio(320e6, 64 * 320e6, 60, carrier_hz=2.44e9, bandwidth_hz=80e6)
TAG = np.array([14.0, 10.0, 2.0])
CLEAR = Scene(
    radio=RADIO,
    obstacles=(),
    receivers=(
        Receiver("a", (4.0, 10.0, 2.0)),
        Receiver("b", (24.0, 10.0, 2.0)),
        Receiver("c", (14.0, 20.0, 2.0)),
    ),
    channel=Channel(snr_db=50, lost_share=0, cable_delay_ns=0),
)
"""Each receiver is 10 m from TAG."""
PULSES = ["windowed", "sinc", "raised_cosine", "tapered", "gaussian", "dw1000"]


def measure(bursts=100, echo=0, tag=0, heading=0, **changes):
    """[burst, receiver, tap] complex taps, and the windows' starts in seconds."""
    simulator = Simulator(replace(CLEAR, **changes))
    time_s = np.arange(bursts) / 10
    windows = simulator.measure(np.tile(TAG, (bursts, 1)), time_s, echo, tag, heading)
    assert windows.heard.all()
    start = windows.window_start - windows.window_start[:, :1]
    return windows.cir @ [1, 1j], start / RADIO.tick_rate_hz


def peak_db(cir):
    return 20 * np.log10(np.abs(cir).max(axis=-1) / counts(50))


def spectrum_db(hardware, shares):
    """The pulse's spectrum at these shares of the bandwidth, over that at 0.01."""
    fine = pulse_table(replace(CLEAR, hardware=hardware))[::-1].T.ravel()
    t = np.arange(len(fine)) / PULSE_STEPS / 4
    size = np.abs(np.exp(-2j * np.pi * np.outer([0.01, *shares], t)) @ fine)
    return 20 * np.log10(size[1:] / size[0])


@pytest.mark.parametrize("pulse", PULSES)
def test_a_pulse_peaks_at_its_time_and_has_its_bandwidth(pulse):
    table = pulse_table(replace(CLEAR, hardware=Hardware(pulse)))
    assert table[0].argmax() == table.shape[1] // 2 - 1
    assert table[0].max() == pytest.approx(1, abs=1e-3)
    inside, edge, outside = spectrum_db(Hardware(pulse), [0.2, 0.5, 1.1])
    assert inside > -2
    assert -13 < edge < -2.5
    assert outside < -25


def test_dc_block_and_ringing_shape_the_spectrum():
    passed = spectrum_db(Hardware("sinc", dc_block=0.1), [0.1, 0.4])
    assert passed[0] - passed[1] == pytest.approx(20 * np.log10(0.5 * 17 / 16), abs=0.3)
    comb = spectrum_db(Hardware("sinc", ringing=-0.5, ringing_delay=2), [0.25])
    assert comb[0] == pytest.approx(20 * np.log10(1.5 / 0.5), abs=0.3)


def test_filters_have_their_ripple_and_no_mean_delay():
    scene = Scene(receiver_count=200, hardware=Hardware(ripple_db=1.5, ripple_deg=10))
    frequency = np.fft.fftfreq(128, 1 / scene.radio.sample_rate_hz)
    inside = np.abs(frequency) < 40e6
    response = receiver_filters(scene, 128)[:, inside]
    assert np.std(20 * np.log10(np.abs(response))) == pytest.approx(1.5, rel=0.1)
    assert np.std(np.angle(response, deg=True)) == pytest.approx(10, rel=0.1)
    delay_s = np.polyfit(frequency[inside], np.angle(response).T, 1)[0] / (2 * np.pi)
    assert np.abs(delay_s).max() < 1e-12


def test_an_echo_merges_with_the_direct_path_at_its_carrier_phase():
    floor = Channel(50, 0, lost_share=0, floor_reflection=1, bounces=1)
    for height_m in 0.3, 0.5, 0.7:
        receivers = tuple(Receiver(name, (4.0, 10.0, height_m)) for name in "abc")
        direct_m, echo_m = np.hypot(10, 2 - height_m), np.hypot(10, 2 + height_m)
        turn = np.exp(-2j * np.pi * (echo_m - direct_m) / CLEAR.wavelength_m)
        cir, _ = measure(10, echo=1, receivers=receivers, channel=floor)
        expected = abs(10 / direct_m + 10 / echo_m * turn)
        assert 10 ** (peak_db(cir).mean() / 20) == pytest.approx(expected, abs=0.06)


def test_a_wearer_shades_each_path_by_its_direction():
    track = Track(tags=2, worn_share=0.5)
    assert peak_db(measure(tag=1, track=track)[0]).mean(0) == pytest.approx([-15, 0, -2], abs=1)
    assert peak_db(measure(tag=2, track=track)[0]).mean(0) == pytest.approx([0, 0, 0], abs=0.3)
    # With its back to receiver a, the echo off the wall ahead is the same as without a wearer.
    wall = Channel(50, 0.9, lost_share=0, floor_reflection=0, ceiling_reflection=0, bounces=1)
    radio = replace(RADIO, taps=120)
    worn, bare = (
        np.abs(measure(5, 1, t, track=track, channel=wall, radio=radio)[0]) for t in (1, 2)
    )
    echo = counts(50) * 0.9 * 10 / 62
    assert worn[:, 0, 70:].max() == pytest.approx(echo, rel=0.1)
    assert bare[:, 0, 70:].max() == pytest.approx(echo, rel=0.1)


def test_antenna_patterns_have_their_deviation_and_turn_with_the_tag():
    changes = {"antennas": Antennas(tag_pattern_db=3), "track": Track(tags=400)}
    tags = np.arange(1, 401)
    ahead, turned = (peak_db(measure(400, 0, tags, h, **changes)[0]) for h in (0, np.pi))
    assert ahead.std() == pytest.approx(3, rel=0.12)
    assert turned[:, 0] == pytest.approx(ahead[:, 1], abs=0.6)


def test_people_block_a_link_for_their_share_of_the_time():
    channel = replace(CLEAR.channel, people_share=0.2, people_loss_db=12)
    loss_db = -peak_db(measure(3000, channel=channel)[0])
    assert (loss_db > 1).mean() == pytest.approx(0.2, abs=0.03)
    assert loss_db.max() == pytest.approx(12, abs=0.7)
    assert np.abs(np.diff(loss_db > 1, axis=0)).mean() < 0.05  # they stay for a while


@pytest.mark.parametrize("pulse", PULSES)
def test_a_time_alone_is_one_tap_at_the_arrival(pulse):
    receivers = tuple(Receiver(str(x), (x, 10.0, 2.0)) for x in (4.0, 17.3, 30.1))
    cir, start_s = measure(receivers=receivers, hardware=Hardware(pulse, time_only_share=1))
    assert np.array_equal(np.nonzero(cir)[2], np.full(300, 10))
    assert np.abs(start_s * LIGHT_M_PER_S - [0, -6.7, 6.1]).max() < 0.1


def test_a_time_alone_agrees_with_other_receivers_peaks():
    cir, start_s = measure(hardware=Hardware(time_only_share=0.5))
    alone = (cir[0] != 0).sum(axis=1) == 1
    assert 0 < alone.sum() < 3
    peak_s = (start_s + np.abs(cir).argmax(axis=2) / RADIO.sample_rate_hz).mean(axis=0)
    assert np.ptp(peak_s) < 0.4e-9


def test_jitter_has_its_deviation():
    _, start_s = measure(1000, hardware=Hardware(jitter_ps=500, time_only_share=1))
    assert start_s[:, 1].std() == pytest.approx(2**0.5 * 500e-12, rel=0.1)


def test_the_trigger_and_lead_place_the_window():
    cir, _ = measure(hardware=Hardware(trigger_share=1, lead_taps=25))
    assert np.abs(np.abs(cir).argmax(axis=2) - 25).max() <= 1
    cir, _ = measure(faults=Faults(late_share=1))
    assert (np.abs(cir[..., 1]) > 0.28 * np.abs(cir).max(axis=2)).all()


def test_dc_offset_and_tone_have_their_level():
    quiet = measure(faults=Faults(dc_offset_db=20))[0][..., 35:]
    assert np.abs(quiet.mean(axis=(0, 2))) == pytest.approx(counts(20), rel=0.03)
    quiet = measure(faults=Faults(tone_db=20))[0][..., 35:]
    step = (quiet[..., 1:] * quiet[..., :-1].conj()).mean(axis=(0, 2))
    assert np.abs(step) == pytest.approx(counts(20) ** 2, rel=0.05)
    assert np.abs(quiet.mean(axis=(0, 2))).max() < counts(20) / 3


def test_few_bits_clipping_and_gain_control_set_the_range():
    def largest(**changes):
        return np.abs(measure(**changes)[0].view(float)).max(axis=2)

    six_bits = largest(faults=Faults(bits=6))
    assert 18 <= six_bits.min() < six_bits.max() == 31
    assert (largest(faults=Faults(clip_db=40)) == round(counts(40))).all()
    assert largest(hardware=Hardware(gain_control=True)).min() >= 4000
    # Without a fault, a window that is too strong for 16 bits keeps its shape.
    loud = np.abs(measure(channel=replace(CLEAR.channel, snr_db=80))[0].view(float))
    assert ((loud == 32767).sum(axis=2) == 1).mean() > 0.98


def test_collisions_hit_their_share_of_the_windows_at_faulty_receivers():
    cir, _ = measure(1000, faults=Faults(receiver_share=0.5, collision_share=0.4))
    second_half = (np.abs(cir[..., 32:]).max(axis=2) > counts(32)).mean(axis=0)
    assert second_half.min() == 0
    assert second_half.max() == pytest.approx(0.4 / 2, abs=0.06)
