"""The shape of one path in a window, and each receiver's own filter."""

import math

import numpy as np
from numpy.typing import NDArray

from cirloc_training.simulator.scene import Scene
from cirloc_training.simulator.settings import Hardware

PULSE_STEPS = 512
"""The pulse is tabulated for this many fractions of a tap."""
REACH = {"windowed": 4.5, "sinc": 16, "raised_cosine": 8, "tapered": 10, "gaussian": 3, "dw1000": 8}
"""How far each pulse is drawn to each side of its peak, in units of 1 / bandwidth."""
RINGING_REACH = 8
FIRST_PEAK_SHARE = 0.3
"""Above any side lobe. A pulse that rings may have a later lobe that is higher than its first."""
RIPPLES = 3
"""A filter's gain and phase have up to this many half waves over the band."""


def pulse_table(scene: Scene) -> NDArray[np.float32]:
    """[step, tap]: the pulse whose first peak lies `step / PULSE_STEPS` after the middle tap."""
    width = scene.bandwidth_hz / scene.radio.sample_rate_hz
    hardware = scene.hardware
    rings = RINGING_REACH if hardware.dc_block or hardware.ringing else 0
    reach = math.ceil(max(REACH[hardware.pulse], rings) / width)
    taps = np.arange(-reach, reach + 2) - (np.arange(PULSE_STEPS)[:, None] + 0.5) / PULSE_STEPS
    # The last taps fade out, so that the pulse ends without a step.
    fade = np.cos(np.pi / 2 * taps / (reach + 1)) ** 2
    if hardware.pulse != "windowed":
        fade = np.minimum(1, 4 * fade)
    t = np.arange(-32, 32, 1 / 128)  # in units of 1 / bandwidth
    shape = _through_analogue_parts(hardware, _shape(hardware, t), t[1] - t[0])
    shape /= np.abs(shape).max()
    first_peak = ((shape > FIRST_PEAK_SHARE) & (shape >= np.roll(shape, -1))).argmax()
    pulse = np.interp(width * taps, t - t[first_peak], shape)
    return np.asarray(pulse * fade, np.float32)


def _through_analogue_parts(
    hardware: Hardware, shape: NDArray[np.float64], step: float
) -> NDArray[np.float64]:
    """A pulse after two high-pass stages that block DC, and with the antenna's own echo."""
    frequency = np.fft.rfftfreq(len(shape), step)
    response = 1 + hardware.ringing * np.exp(-2j * np.pi * frequency * hardware.ringing_delay)
    if hardware.dc_block:
        response *= (1j * frequency / (1j * frequency + hardware.dc_block)) ** 2
    return np.fft.irfft(np.fft.rfft(shape) * response)


def _shape(hardware: Hardware, t: NDArray[np.floating]) -> NDArray[np.float64]:
    """The pulse at `t` in units of 1 / bandwidth, of any height and at any time near 0."""
    rolloff = hardware.rolloff
    shape: NDArray[np.float64]
    match hardware.pulse:
        case "windowed" | "sinc":
            shape = np.sinc(t)
        case "raised_cosine":  # 6 dB down at the band's edges
            shape = np.sinc(t) * (np.sinc(rolloff * t - 0.5) + np.sinc(rolloff * t + 0.5))
        case "tapered":  # the spectrum falls as a cosine to 1 - rolloff at the band's edges
            shape = np.sinc(t) + rolloff / (4 - 2 * rolloff) * (np.sinc(t - 1) + np.sinc(t + 1))
        case "gaussian":  # 6 dB down at the band's edges
            shape = np.exp(-((np.pi * t / 2) ** 2) / math.log(2))
        case "dw1000":
            # The response of a Butterworth low-pass: a steep rise, and then it rings.
            order = 3 + round(3 * rolloff)
            poles = np.pi * np.exp(1j * np.pi * (2 * np.arange(order) + order + 1) / (2 * order))
            residues = 1 / np.polyval(np.polyder(np.poly(poles)), poles)
            shape = (np.exp(np.outer(np.maximum(t, 0), poles)) @ residues).real
    return shape


def receiver_filters(scene: Scene, length: int) -> NDArray[np.complex64]:
    """[receiver, frequency] for a DFT of `length` taps.

    The phase has no slope over the band, so that a receiver's whole delay is its cable's.
    """
    hardware = scene.hardware
    band = np.fft.fftfreq(length, 1 / scene.radio.sample_rate_hz) / scene.bandwidth_hz
    inside, band = np.abs(band) <= 0.5, band.clip(-0.6, 0.6)
    angles = np.pi * np.arange(1, RIPPLES + 1)[:, None] * band
    waves = np.concatenate([np.cos(angles), np.sin(angles)])
    waves -= waves[:, inside].mean(axis=1, keepdims=True)
    sloped = waves[:, inside] @ band[inside] / (band[inside] @ band[inside])
    level = waves - np.outer(sloped, band)
    names = scene.site.names
    draws = np.array(
        [scene.random(f"filter {name}").normal(size=(2, len(waves))) for name in names]
    )
    gain_db = hardware.ripple_db * draws[:, 0] @ waves / np.sqrt(waves[:, inside].var(1).sum())
    phase_deg = hardware.ripple_deg * draws[:, 1] @ level / np.sqrt(level[:, inside].var(1).sum())
    response = 10 ** (gain_db / 20) * np.exp(1j * np.radians(phase_deg))
    return np.asarray(response, np.complex64)
