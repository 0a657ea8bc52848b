import numpy as np
import pytest

from cirloc_shared.preparation import LEAD_TAPS, Preparation
from cirloc_shared.site import Radio


def windows(paths, taps=60, band=0.785, noise=0.002):
    """Band-limited windows from (delay [window] in taps, amplitude) pairs."""
    rng = np.random.default_rng(0)
    z = sum(size * np.sinc(band * (np.arange(taps) - delay[:, None])) for delay, size in paths)
    z = z * np.exp(2j * np.pi * rng.random((len(z), 1)))
    cir = np.stack([z.real, z.imag], axis=2) + noise * rng.normal(size=(*z.shape, 2))
    return (1000 * cir).astype(np.float32)


def prepare(cir, kind="first_path"):
    return Preparation(kind).preparer(Radio(1e9, 1e9, cir.shape[1]))(cir)


@pytest.mark.parametrize(("taps", "band"), [(60, 0.785), (96, 0.5), (366, 0.5), (24, 0.8)])
def test_the_first_path_is_timed_to_a_fiftieth_of_a_tap(taps, band):
    delay = np.linspace(9, taps - 11, 301)
    prepared = prepare(windows([(delay, 1)], taps, band))
    assert prepared.usable.all()
    assert np.std(prepared.shift_taps - delay) < 0.02


def test_a_weak_first_path_is_preferred_to_a_strong_echo():
    delay = np.linspace(40, 41, 50)
    shift = prepare(windows([(delay, 0.2), (delay + 30, 1j)], 366, 0.5)).shift_taps
    assert np.abs(shift - (delay - 1.2)).max() < 0.6


def test_features_depend_on_neither_delay_nor_phase_nor_gain():
    delay = np.linspace(10, 13, 40)
    cir = windows([(delay, 1), (delay + 3.3, 0.5j)], noise=0)
    features = prepare(cir * np.geomspace(1e-6, 1e6, 40, dtype=np.float32)[:, None, None]).features
    near = features[:, LEAD_TAPS : LEAD_TAPS + 2]
    assert np.ptp(near, axis=0).max() < 0.03
    assert near[..., 1].min() > 0.6


def test_timing_alone_gives_the_same_time():
    cir = windows([(np.linspace(2, 57, 99), 1)])
    assert np.array_equal(prepare(cir, "timing").shift_taps, prepare(cir).shift_taps)


def test_the_paper_standardizes_each_window_and_moves_none():
    prepared = prepare(windows([(np.linspace(10, 20, 9), 1)]), "paper")
    assert np.allclose(prepared.features.mean(axis=(1, 2)), 0, atol=1e-5)
    assert np.allclose(prepared.features.std(axis=(1, 2)), 1, atol=1e-4)
    assert not prepared.shift_taps.any()


@pytest.mark.parametrize("kind", ["link", "first_path", "timing", "paper"])
def test_windows_without_a_signal_are_unusable_and_stay_finite(kind):
    cir = np.random.default_rng(0).normal(size=(1000, 60, 2)).astype(np.float32)
    cir[0], cir[1], cir[2, 7], cir[3, 9] = 0, 32767, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        prepared = prepare(cir, kind)
    assert not prepared.usable[:4].any()
    assert prepared.usable.mean() < 0.05
    assert np.isfinite(prepared.features).all()
    assert np.isfinite(prepared.shift_taps).all()


def test_a_window_that_is_clipped_hard_is_unusable():
    cir = windows([(np.linspace(10, 13, 40), 1)])
    assert prepare(cir.clip(-800, 800)).usable.all()
    assert not prepare(cir.clip(-100, 100)).usable.any()


@pytest.mark.parametrize("taps", [8, 9, 17, 61, 4096])
def test_a_window_is_prepared_alike_alone_and_in_a_batch(taps):
    rng = np.random.default_rng(taps)
    cir = (rng.standard_cauchy((20, taps, 2)) * 50).clip(-32768, 32767).astype(np.int16)
    whole, alone = prepare(cir), prepare(cir[7:8])
    assert np.allclose(whole.shift_taps[7], alone.shift_taps, atol=0.01)
    assert np.allclose(whole.features[7], alone.features, atol=0.05)
    assert prepare(cir[:0]).features.shape == (0, *whole.features.shape[1:])


@pytest.mark.parametrize("cycles", [0, 0.113, -0.31], ids=["DC", "tone", "another tone"])
def test_an_offset_or_a_tone_neither_hides_nor_moves_the_first_path(cycles):
    cir = windows([(np.linspace(10, 13, 40), 1)])
    turn = 2 * np.pi * cycles * np.arange(60) + 1
    spoiled = cir + 300 * np.stack([np.cos(turn), np.sin(turn)], axis=1).astype(np.float32)
    assert not prepare(spoiled).usable.any()
    cleaned = prepare(spoiled, "link")
    assert cleaned.usable.all()
    assert np.abs(cleaned.shift_taps - prepare(cir, "link").shift_taps).max() < 0.1


def test_taps_of_six_bits_are_not_taken_for_clipped_ones():
    cir = np.rint(windows([(np.linspace(10, 13, 200), 1)]).clip(-500, 500) / 16).astype(np.int16)
    assert prepare(cir, "link").usable.all()


def test_an_oversampled_pulse_is_thinned_out_and_keeps_its_time():
    delay = np.linspace(40, 48, 101)
    cir = windows([(delay, 1)], taps=200, band=0.2)
    prepared = Preparation("link", stride=4).preparer(Radio(1e9, 1e9, 200))(cir)
    assert np.std(prepared.shift_taps - delay) < 0.08
    assert np.ptp(prepared.features[:, 7:9], axis=0).max() < 0.05
