"""What receivers make of a signal: their filter, trigger, noise, faults and integer taps."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cirloc_training.simulator.pulses import PULSE_STEPS, receiver_filters
from cirloc_training.simulator.scene import Scene

Signal = NDArray[np.complex64]

NOISE_COUNTS = 4.0
"""The noise's deviation in I and in Q, at a receiver of nominal gain."""
TRIGGER_COUNTS = 5 * NOISE_COUNTS
FULL_SCALE = 32767
CONTROLLED_COUNTS = (4000, 8000)
"""Gain control brings a window's peak into this range."""
FILLED_SHARE = (0.6, 1.0)
"""How much of the range of a few bits the peak fills."""
COLLISION_DB = (-15.0, 5.0)
"""The other tag's peak over that of the window's own."""
LATE_TAPS = 2
"""A late window opens fewer than this many taps before its trigger."""
SIDE_LOBE_SHARE = 0.3
"""A leading edge is looked for no lower than this share of the peak."""
UPSAMPLING = 8


class Windows(NamedTuple):
    cir: NDArray[np.int16]  # [link, tap, 2]
    start_tap: NDArray[np.float64]  # [link], in the signal; whole, except for a time alone
    heard: NDArray[np.bool_]  # [link]


def counts(over_noise_db: float) -> float:
    """The amplitude of a signal with this much more power than the noise."""
    return float(NOISE_COUNTS * 2**0.5 * 10 ** (over_noise_db / 20))


class Frontend:
    """A scene's receivers, for signals of `length` taps that are made of `pulse`."""

    def __init__(
        self, scene: Scene, pulse: NDArray[np.float32], length: int, random: np.random.Generator
    ) -> None:
        self._scene, self._random, hardware = scene, random, scene.hardware
        uneven = hardware.ripple_db or hardware.ripple_deg
        self._filters = receiver_filters(scene, length) if uneven else None
        sources = [scene.random(f"hardware {name}") for name in scene.site.names]
        draws = np.array([(source.normal(), *source.random(4)) for source in sources]).T
        self._gain = (10 ** (hardware.gain_db * draws[0] / 20)).astype(np.float32)
        self._time_only = draws[1] < hardware.time_only_share
        self._faulty = draws[2] < scene.faults.receiver_share
        self._offset_phase = np.exp(2j * np.pi * draws[3])
        self._tone_per_tap = (draws[4] - 0.5) * scene.bandwidth_hz / scene.radio.sample_rate_hz
        rise = pulse[::-1, : pulse.shape[1] // 2].T.ravel()  # in order of time, up to the peak
        self._rise_taps = (rise[::-1] < rise[-1] / 2).argmax() / PULSE_STEPS

    def __call__(self, signal: Signal, receiver: NDArray[np.int64]) -> Windows:
        """The windows that [link] `receiver` cut out of [link, tap] `signal`."""
        scene, random = self._scene, self._random
        if self._filters is not None:
            signal = np.asarray(
                np.fft.ifft(np.fft.fft(signal) * self._filters[receiver]), np.complex64
            )
        taps, lead, faulty = scene.radio.taps, scene.lead_taps, self._faulty[receiver]
        size = np.abs(signal[:, lead : signal.shape[1] - taps + 1])
        threshold = np.maximum(scene.hardware.trigger_share * size.max(axis=1), TRIGGER_COUNTS)
        above = size >= threshold[:, None]
        start = above.argmax(axis=1)
        heard = above.any(axis=1) & (random.random(len(start)) >= scene.channel.lost_share)
        late = faulty & (random.random(len(start)) < scene.faults.late_share)
        start[late] += np.maximum(0, lead - random.integers(LATE_TAPS, size=late.sum()))
        window = sliding_window_view(signal, taps, axis=1)[np.arange(len(start)), start]
        self._interfere(window, receiver)
        parts = window.view(np.float32)  # [link, I and Q of each tap]
        parts += NOISE_COUNTS * random.standard_normal(parts.shape, np.float32)
        start_tap, alone = start.astype(np.float64), self._time_only[receiver]
        if alone.any():
            start_tap[alone] += self._leading_edge(window[alone]) - lead
            peak = np.abs(window[alone]).max(axis=1)
            window[alone] = 0
            window[alone, lead] = peak
        self._scale(parts, receiver)
        return Windows(np.rint(parts).astype(np.int16).reshape(-1, taps, 2), start_tap, heard)

    def _interfere(self, window: Signal, receiver: NDArray[np.int64]) -> None:
        """Add other tags' bursts, the DC offset and the tone to [link, tap]."""
        faults, random, faulty = self._scene.faults, self._random, self._faulty[receiver]
        taps = np.arange(window.shape[1])
        hit = np.flatnonzero(faulty & (random.random(len(window)) < faults.collision_share))
        if len(hit):
            # Another link's window stands in for the other tag's, at any time in this one.
            other = window[random.integers(len(window), size=len(hit))]
            scale = np.abs(window[hit]).max(axis=1) / (np.abs(other).max(axis=1) + NOISE_COUNTS)
            scale = scale * 10 ** (random.uniform(*COLLISION_DB, len(hit)) / 20)
            scale = scale * np.exp(2j * np.pi * random.random(len(hit)))
            source = taps + self._scene.lead_taps - random.integers(len(taps), size=(len(hit), 1))
            moved = np.take_along_axis(other, source.clip(0, taps[-1]), axis=1)
            window[hit] += moved * scale[:, None] * ((source >= 0) & (source < len(taps)))
        if faults.dc_offset_db is not None:
            window += (counts(faults.dc_offset_db) * faulty * self._offset_phase[receiver])[:, None]
        if faults.tone_db is not None:
            turns = np.outer(self._tone_per_tap[receiver[faulty]], taps)
            start = random.random((len(turns), 1))
            window[faulty] += counts(faults.tone_db) * np.exp(2j * np.pi * (start + turns))

    def _scale(self, parts: NDArray[np.float32], receiver: NDArray[np.int64]) -> None:
        """Clip [link, I and Q of each tap], and scale it to the counts that are reported."""
        faults, random, faulty = self._scene.faults, self._random, self._faulty[receiver]
        if faults.clip_db is not None:
            parts[faulty] = parts[faulty].clip(-counts(faults.clip_db), counts(faults.clip_db))
        peak = np.abs(parts).max(axis=1) + 1e-6
        gain = np.minimum(self._gain[receiver], FULL_SCALE / peak)  # a sound receiver backs off
        if self._scene.hardware.gain_control:
            gain = random.uniform(*CONTROLLED_COUNTS, len(peak)) / peak
        if faults.bits is not None:
            filled = (2 ** (faults.bits - 1) - 1) * random.uniform(*FILLED_SHARE, len(peak))
            gain = np.where(faulty, filled / peak, gain)
        parts *= gain.astype(np.float32)[:, None]

    def _leading_edge(self, window: Signal) -> NDArray[np.float64]:
        """[link] in taps: where the first path reaches half of its height, plus a pulse's rise."""
        taps, link = window.shape[1], np.arange(len(window))
        spectrum = np.fft.fftshift(np.fft.fft(window, 2 * taps), axes=1)
        size = np.abs(np.fft.ifft(spectrum, 2 * taps * UPSAMPLING))[:, : taps * UPSAMPLING]
        steps = np.arange(size.shape[1])
        share = max(self._scene.hardware.trigger_share, SIDE_LOBE_SHARE)
        strong = size >= share * size.max(axis=1, keepdims=True)
        top = (strong & (size >= np.roll(size, -1, axis=1))).argmax(axis=1)
        half = size[link, top] / 2
        before = np.where((size < half[:, None]) & (steps < top[:, None]), steps, 0).max(axis=1)
        low, high = size[link, before], size[link, before + 1]
        part = ((half - low) / np.maximum(high - low, 1e-9)).clip(0, 1)
        edge: NDArray[np.float64] = (before + part) / UPSAMPLING + self._rise_taps
        return edge
