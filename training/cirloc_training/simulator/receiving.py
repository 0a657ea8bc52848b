"""What the receivers make of the paths: band-limited, noisy, triggered windows."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cirloc_shared.recording import (
    MAX_REFERENCE_TAPS,
    Labels,
    Measurements,
    Reference,
    write_recording,
)
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.simulator.paths import Floats, Paths
from cirloc_training.simulator.scene import CARRIER_HZ, Scene
from cirloc_training.simulator.tracks import follow

NOISE_COUNTS = 4.0
"""The noise's deviation in I and in Q."""
TRIGGER_OF_PEAK, TRIGGER_COUNTS = 0.3, 5 * NOISE_COUNTS
PULSE_STEPS = 512
"""The pulse is tabulated for this many fractions of a tap."""
CHUNK_TAPS = 400_000
REFERENCE_BURSTS = 100
REFERENCE_ECHO = 0.1
"""Reference tags are mounted for a clean channel: their echoes have this much amplitude."""
START_S = 1000.0


class Simulator:
    """The receivers of a scene. `delay_s` [receiver] holds the cable delays, and may be changed."""

    def __init__(self, scene: Scene, seed: int = 0) -> None:
        self.scene, self.site, self._seed = scene, scene.site, seed
        self._random = np.random.default_rng(seed)
        self._paths = Paths(scene)
        seeds = ([scene.site_seed, *name.encode()] for name in self.site.names)
        shares = np.array([np.random.default_rng(each).random() for each in seeds])
        self.delay_s = shares * scene.channel.cable_delay_ns * 1e-9
        radio = scene.radio
        width = radio.bandwidth_hz / radio.sample_rate_hz if radio.bandwidth_hz else 0.8
        self._reach = math.ceil(4.5 / width)
        t = (
            np.arange(-self._reach, self._reach + 2)
            - (np.arange(PULSE_STEPS)[:, None] + 0.5) / PULSE_STEPS
        )
        pulse = np.sinc(width * t) * np.cos(np.pi / 2 * t / (self._reach + 1)) ** 2
        self._pulse = pulse.astype(np.complex64)
        self._step = max(
            1, CHUNK_TAPS // (len(self.delay_s) * max(radio.taps, len(self._paths.source) // 2))
        )

    def chunks(self) -> Iterator[tuple[Measurements, Labels]]:
        """The bursts of the scene's track."""
        bursts = self.scene.track.bursts
        for start in range(0, bursts, self._step):
            labels = follow(
                self.scene, np.arange(start, min(start + self._step, bursts)), self._seed
            )
            assert labels.position is not None
            yield self.measure(labels.position, labels.time_s), labels

    def reference(self) -> Reference | None:
        places = np.array([tag.position for tag in self.site.reference_tags])
        if not len(places):
            return None
        fitting = MAX_REFERENCE_TAPS // (len(self.delay_s) * self.site.radio.taps)
        each = min(REFERENCE_BURSTS, min(1000, fitting) // len(places))
        position = np.tile(places, (max(1, each), 1))
        time_s = np.arange(len(position), dtype=np.float64) / 100
        return Reference(self.measure(position, time_s, REFERENCE_ECHO), position)

    def measure(
        self, position: NDArray[np.float64], time_s: NDArray[np.float64], echo: float = 1.0
    ) -> Measurements:
        """Bursts from [burst, 3] in metres at about [burst] seconds. `echo` scales all echoes."""
        parts = [slice(i, i + self._step) for i in range(0, len(position), self._step)]
        return Measurements.concatenate(
            [self._measure(position[p], time_s[p], echo) for p in parts]
        )

    def _measure(
        self, position: NDArray[np.float64], time_s: NDArray[np.float64], echo: float
    ) -> Measurements:
        radio, random = self.scene.radio, self._random
        shape, lead = (len(position), len(self.delay_s)), radio.taps // 6
        direct_m = np.linalg.norm(position[:, None] - self._paths.source[0], axis=2)
        sent = random.uniform(0, 1e-6, (len(position), 1))
        tap, inside = np.divmod(
            (sent + self.delay_s + direct_m / LIGHT_M_PER_S) * radio.sample_rate_hz, 1
        )
        margin = max(lead, self._reach)
        signal = self._render(position, direct_m, margin + inside, echo)

        size = np.abs(signal[:, lead : signal.shape[1] - radio.taps + lead])
        above = size >= np.maximum(TRIGGER_OF_PEAK * size.max(axis=1), TRIGGER_COUNTS)[:, None]
        start = above.argmax(axis=1)
        heard = above.any(axis=1) & (random.random(len(start)) >= self.scene.channel.lost_share)
        window = sliding_window_view(signal, radio.taps, axis=1)[np.arange(len(start)), start]
        cir = window.view(np.float32).reshape(-1, radio.taps, 2)
        cir += NOISE_COUNTS * random.standard_normal(cir.shape, np.float32)
        cir[~heard] = 0

        taps = tap - margin + start.reshape(shape)
        ticks = np.rint(taps * (radio.tick_rate_hz / radio.sample_rate_hz)).astype(np.int64)
        ticks += ((START_S + time_s[:, None]) * radio.tick_rate_hz).astype(np.int64)
        counts = np.rint(cir, out=cir).clip(-32767, 32767).astype(np.int16)
        heard = heard.reshape(shape)
        return Measurements(counts.reshape(*shape, -1, 2), ticks * heard, heard)

    def _render(
        self,
        position: NDArray[np.float64],
        direct_m: NDArray[np.float64],
        direct_tap: NDArray[np.float64],
        echo: float,
    ) -> NDArray[np.complex64]:
        """[burst x receiver, tap] without noise, the direct path at `direct_tap` of each."""
        radio, paths = self.scene.radio, self._paths
        gains = paths.gains(position)
        gains[1:] *= echo
        gains *= NOISE_COUNTS * 2**0.5 * 10 * 10 ** (self.scene.channel.snr_db / 20)
        width = self._pulse.shape[1]
        signal = np.zeros((direct_m.size, radio.taps * 5 // 3 + 2 * width), np.complex64)
        spans = sliding_window_view(signal, width, axis=1, writeable=True)
        taps_per_m = radio.sample_rate_hz / LIGHT_M_PER_S
        origin = (direct_tap - self._reach - direct_m * taps_per_m).astype(np.float32).ravel()
        radians_per_m = -2 * np.pi * (radio.carrier_hz or CARRIER_HZ) / LIGHT_M_PER_S
        oscillator = self._random.uniform(0, 2 * np.pi, direct_m.size).astype(np.float32)
        tag = position.T.astype(np.float32)[..., None]
        for gain, source, extra_m in zip(gains, paths.source, paths.extra_m, strict=True):
            way_m: Floats = np.sqrt(sum((tag[a] - source[:, a]) ** 2 for a in range(3)))
            amplitude, length_m = (gain / np.maximum(way_m, 1)).ravel(), (way_m + extra_m).ravel()
            step = np.maximum((origin + length_m * taps_per_m) * PULSE_STEPS, 0).astype(np.int32)
            audible = np.abs(amplitude) > NOISE_COUNTS / 2
            link = np.flatnonzero(audible & (step < spans.shape[1] * PULSE_STEPS))
            angle = length_m[link] * radians_per_m + oscillator[link]
            phasor = amplitude[link] * (np.cos(angle) + 1j * np.sin(angle))
            tap, fraction = np.divmod(step[link], PULSE_STEPS)
            spans[link, tap] += self._pulse.take(fraction, axis=0) * phasor[:, None]
        return signal


def simulate(scene: Scene, path: Path, seed: int = 0, force: bool = False) -> int:
    """Write a recording of `scene`, and return the number of its bursts.

    `seed` draws the noise, the losses, the times of transmission and a wander's figures.
    """
    simulator = Simulator(scene, seed)
    return write_recording(path, scene.site, simulator.chunks(), simulator.reference(), force)
