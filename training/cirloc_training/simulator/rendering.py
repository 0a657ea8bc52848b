"""From paths to a signal: antennas and bodies weigh each path, which then adds its pulse."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.simulator.paths import (
    ARRIVAL,
    DEPARTURE,
    IMAGINARY,
    LENGTH,
    NEPERS_PER_DB,
    REAL,
    Paths,
)
from cirloc_training.simulator.pulses import PULSE_STEPS, pulse_table
from cirloc_training.simulator.scene import Scene

PATTERN_TERMS = 8
"""An antenna's logarithmic gain is a sum of this many harmonics of the direction."""
PERSON_COSINE = math.cos(math.radians(25))
"""A person shades the paths that leave the tag within this angle of the direct one."""
PERSON_PERIOD_S = (5.0, 30.0)
"""Somebody steps into each link once in a time from this range."""


class Senders(NamedTuple):
    """The tag of each burst."""

    tag: NDArray[np.int64]  # [burst]; 0 is a plain antenna that nobody wears
    heading: NDArray[np.float64]  # [burst], radians from x towards y
    time_s: NDArray[np.float64]  # [burst]


class _Constants(NamedTuple):
    taps_per_m: float
    wavelength_m: float
    overhead_nepers: float
    body_nepers: float
    body_cosine: float
    body_delay_m: float


class Renderer:
    """Draws a scene's antennas, and renders paths through them into signals of `length` taps."""

    def __init__(self, scene: Scene) -> None:
        self._scene, antennas = scene, scene.antennas
        self.pulse = pulse_table(scene)
        tags, names = scene.track.tags + 1, scene.site.names
        draws = scene.random("tags").normal(size=(tags, 2 * PATTERN_TERMS + 4))
        draws[0] = 0
        self._tag_pattern = _pattern_terms(draws[:, 4:], antennas.tag_pattern_db)
        self._tag_gain = 10 ** (antennas.tag_power_db * draws[:, 0] / 20)
        self._tilt = np.radians(antennas.tilt_deg) * (draws[:, 1] + 1j * draws[:, 2]) / 2**0.5
        self._tag_luck = 1000 * draws[:, 3]
        draws = np.array([scene.random(f"antenna {n}").normal(size=draws.shape[1]) for n in names])
        self._receiver_pattern = _pattern_terms(draws[:, 4:], antennas.receiver_pattern_db)
        self._receiver_luck = 1000 * draws[:, 3]
        self._constants = _Constants(
            scene.radio.sample_rate_hz / LIGHT_M_PER_S,
            scene.wavelength_m,
            NEPERS_PER_DB * antennas.overhead_loss_db,
            NEPERS_PER_DB * antennas.body_loss_db,
            math.cos(math.radians(antennas.body_width_deg / 2)),
            antennas.body_delay_ps * 1e-12 * LIGHT_M_PER_S,
        )

    def polarisation(self, senders: Senders) -> NDArray[np.float64]:
        """[burst, 3]: the unit vector along each tag's antenna."""
        tilt = self._tilt[senders.tag] * np.exp(1j * senders.heading)
        lean = tilt * np.sinc(np.abs(tilt) / np.pi)
        return np.column_stack([lean.real, lean.imag, np.cos(np.abs(tilt))])

    def __call__(
        self,
        paths: Paths,
        senders: Senders,
        receiver: NDArray[np.int64],
        direct_tap: NDArray[np.float64],
        gain: NDArray[np.complex128],
        echo: float,
        length: int,
    ) -> NDArray[np.complex64]:
        """[link, length] without noise, with the direct path's peak at `direct_tap`.

        All arrays are by link, `senders` too. `echo` scales all echoes.
        """
        signal = np.zeros((len(receiver), 2, length), np.float32)
        _render(
            signal,
            *paths,
            self.pulse,
            direct_tap - (self.pulse.shape[1] // 2 - 1),
            gain * self._tag_gain[senders.tag],
            float(echo),
            senders.heading,
            (senders.tag > 0) & (senders.tag <= self._scene.track.worn_tags),
            self._person_nepers(senders, receiver),
            self._tag_pattern[senders.tag],
            self._receiver_pattern[receiver],
            self._constants,
        )
        return signal[:, 0] + np.complex64(1j) * signal[:, 1]

    def _person_nepers(self, senders: Senders, receiver: NDArray[np.int64]) -> NDArray[np.float64]:
        """[link]: the loss behind a person, who crosses each link at a period of its own."""
        channel = self._scene.channel
        luck = self._tag_luck[senders.tag] + self._receiver_luck[receiver]
        period_s = np.interp(luck % 1, (0, 1), PERSON_PERIOD_S)
        crossed = (senders.time_s / period_s + 100 * luck) % 1 / max(channel.people_share, 1e-12)
        depth: NDArray[np.float64] = np.minimum(1, 2 * np.sin(np.pi * np.minimum(crossed, 1)))
        return NEPERS_PER_DB * channel.people_loss_db * depth


def _pattern_terms(draws: NDArray[np.float64], deviation_db: float) -> NDArray[np.float32]:
    """[antenna, gain or phase, term] from standard normal draws.

    The squares of the harmonics add up to about 3 in any direction. The phase varies by as many
    radians as the gain does by nepers.
    """
    terms = draws.reshape(-1, 2, PATTERN_TERMS) * NEPERS_PER_DB * deviation_db / math.sqrt(3)
    return terms.astype(np.float32)


@njit(cache=True, fastmath=True, error_model="numpy")
def _render(
    signal: NDArray[np.float32],
    total: NDArray[np.int64],
    table: NDArray[np.float32],
    pulse: NDArray[np.float32],
    first_tap: NDArray[np.float64],
    gain: NDArray[np.complex128],
    echo: float,
    heading: NDArray[np.float64],
    worn: NDArray[np.bool_],
    person_nepers: NDArray[np.float64],
    tag_pattern: NDArray[np.float32],
    receiver_pattern: NDArray[np.float32],
    constants: _Constants,
) -> None:
    """Add to [link, I or Q, tap]. `first_tap` is where the direct path's pulse begins."""
    width = pulse.shape[1]
    for link in range(len(total)):
        paths, own, theirs = table[link], tag_pattern[link], receiver_pattern[link]
        cosine, sine = math.cos(heading[link]), math.sin(heading[link])
        for i in range(total[link]):
            # An edge wave within a wavelength is no echo: it is the soft rim of a shadow.
            scale = echo if paths[i, LENGTH] - paths[0, LENGTH] > constants.wavelength_m else 1.0
            x, y, z = paths[i, DEPARTURE], paths[i, DEPARTURE + 1], paths[i, DEPARTURE + 2]
            ahead, left = cosine * x + sine * y, cosine * y - sine * x
            nepers, phase = _pattern(own, ahead, left, np.float64(z))
            ax, ay, az = paths[i, ARRIVAL], paths[i, ARRIVAL + 1], paths[i, ARRIVAL + 2]
            more = _pattern(theirs, np.float64(ax), np.float64(ay), np.float64(az))
            nepers += more[0] - constants.overhead_nepers * (z**4 + az**4)
            along = x * paths[0, DEPARTURE] + y * paths[0, DEPARTURE + 1]
            along += z * paths[0, DEPARTURE + 2]
            nepers -= person_nepers[link] * _shade(np.float64(along), PERSON_COSINE)
            behind = _shade(-ahead, constants.body_cosine) * worn[link]
            nepers -= constants.body_nepers * behind
            length_m = paths[i, LENGTH] + constants.body_delay_m * behind
            start = first_tap[link] + (length_m - paths[0, LENGTH]) * constants.taps_per_m
            tap, step = divmod(int(start * PULSE_STEPS), PULSE_STEPS)
            if tap < 0 or tap + width > signal.shape[2]:
                continue
            turns = length_m / constants.wavelength_m
            angle = np.float32(phase + more[1] - 2 * math.pi * (turns - math.floor(turns)))
            weight = complex(paths[i, REAL], paths[i, IMAGINARY]) * gain[link]
            weight *= complex(math.cos(angle), math.sin(angle))
            weight *= math.exp(np.float32(nepers)) * scale
            real, imaginary = np.float32(weight.real), np.float32(weight.imag)
            for k in range(width):  # unsigned indices let this loop run in SIMD
                signal[link, 0, np.uint64(tap + k)] += real * pulse[step, k]
                signal[link, 1, np.uint64(tap + k)] += imaginary * pulse[step, k]


@njit(cache=True, fastmath=True)
def _pattern(terms: NDArray[np.float32], x: float, y: float, z: float) -> tuple[float, float]:
    """An antenna's gain in nepers and its phase, towards a unit vector."""
    twice = complex(x, y) * complex(x, y)
    thrice = twice * complex(x, y)
    harmonics = (x, y, z, twice.real, twice.imag, 2 * z * z, thrice.real, thrice.imag)
    nepers = phase = 0.0
    for term in range(PATTERN_TERMS):
        nepers += terms[0, term] * harmonics[term]
        phase += terms[1, term] * harmonics[term]
    return nepers, phase


@njit(cache=True, fastmath=True, error_model="numpy")
def _shade(cosine: float, half_cosine: float) -> float:
    """A soft shadow: 1 at its middle, where `cosine` is 1, and 1/2 at `half_cosine`."""
    depth = max(0.0, 1 - (1 - cosine) / (2 * (1 - half_cosine)))
    return depth * depth * (3 - 2 * depth)
