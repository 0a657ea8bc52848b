"""The simulator: it sends a scene's bursts through the tracer to the receivers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cirloc_shared.recording import (
    MAX_BURSTS,
    MAX_REFERENCE_TAPS,
    MOVED_M,
    Labels,
    Measurements,
    Reference,
    write_recording,
)
from cirloc_shared.schema import require
from cirloc_shared.site import MAX_TAPS
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.simulator.crystals import FreeClocks
from cirloc_training.simulator.frontend import NOISE_COUNTS, TRIGGER_COUNTS, Frontend, counts
from cirloc_training.simulator.hall import build_hall
from cirloc_training.simulator.paths import Tracer
from cirloc_training.simulator.rendering import Renderer, Senders
from cirloc_training.simulator.scene import Scene
from cirloc_training.simulator.tracks import Tracks

CHUNK_TAPS = 400_000
BATCH_LINKS = 600
"""This many links are traced at once, so that their paths stay in the processor's cache."""
USUAL_RECEIVERS = 32
"""A burst seldom reaches more, however large the site."""
SEARCH_M = 30.0
"""A trigger may come this long after the direct path, or two thirds of a window if that is more."""
FAINTEST_COUNTS = NOISE_COUNTS / 3
"""Weaker paths are left out."""
BEST_GAIN = 3.0
"""Echoes and antennas are taken to lift no link by more than this, which limits the range."""
REFERENCE_BURSTS = 100
START_S = 1000.0
BEACON_JITTER = 0.05
"""A beacon is early or late by up to this share of its period."""


class Simulator:
    """The receivers of a scene.

    `site` is what a user would have typed, and `receiver_position` [receiver, 3] is the truth.
    `delay_s` [receiver] holds the cable delays, and may be changed.
    """

    def __init__(self, scene: Scene, seed: int = 0) -> None:
        self.scene, self.site, self._seed = scene, scene.site, seed
        self._random = np.random.default_rng(seed)
        radio, channel = scene.radio, scene.channel
        shares = np.array([scene.random(name).random() for name in self.site.names])
        self.delay_s = shares * channel.cable_delay_ns * 1e-9
        self._renderer, self.clocks = Renderer(scene), None
        if radio.clocks == "free":
            draws = np.random.default_rng([seed, scene.site_seed, *b"crystals"])
            self.clocks = FreeClocks(scene.crystals, len(shares), radio.counter_bits, draws)

        # A signal has room for the lead and a pulse's rise, the search, a window and a pulse's end.
        tap_m, reach = LIGHT_M_PER_S / radio.sample_rate_hz, self._renderer.pulse.shape[1] // 2
        self._direct_tap = scene.lead_taps + reach
        after = max(radio.taps * 2 // 3, min(math.ceil(SEARCH_M / tap_m), MAX_TAPS)) + radio.taps
        self._length = 16 * math.ceil((self._direct_tap + after + reach) / 16)  # for a quick FFT
        self._frontend = Frontend(scene, self._renderer.pulse, self._length, self._random)

        self._counts_at_1_m = 10 * counts(channel.snr_db)
        audible_m = BEST_GAIN * self._counts_at_1_m / TRIGGER_COUNTS
        self._range_m = min(audible_m, channel.range_m or math.inf)
        hall = build_hall(scene, after * tap_m)
        self._tracer = Tracer(hall, after * tap_m, FAINTEST_COUNTS / self._counts_at_1_m)
        self._typed_position = np.array([each.position for each in self.site.receivers])
        self.receiver_position = hall.receivers + scene.origin_m
        self._usual_links = min(len(shares), USUAL_RECEIVERS)
        self._step = max(1, CHUNK_TAPS // (self._usual_links * max(radio.taps, 32)))

    def chunks(self) -> Iterator[tuple[Measurements, Labels]]:
        """The bursts of the scene's track."""
        track, tracks = self.scene.track, Tracks(self.scene, self._seed)
        end_s = START_S + tracks.at(np.array([track.bursts - 1]))[0].time_s[0]
        problem = f"would last {end_s:.3g} s, longer than 63 bits of the radio's ticks"
        require(end_s * self.site.radio.tick_rate_hz < 2**63, "track", problem)
        for start in range(0, track.bursts, self._step):
            labels, heading = tracks.at(np.arange(start, min(start + self._step, track.bursts)))
            assert labels.position is not None
            bursts = self.measure(labels.position, labels.time_s, tag=labels.tag, heading=heading)
            error = track.label_error_m * self._random.normal(size=labels.position.shape)
            yield bursts, replace(labels, position=labels.position + error)

    def reference(self) -> Reference | None:
        places = np.array([tag.position for tag in self.site.reference_tags])
        if not len(places):
            return None
        fitting = MAX_REFERENCE_TAPS // (self._usual_links * self.site.radio.taps)
        each = min(REFERENCE_BURSTS, fitting // len(places))
        position = np.tile(places, (max(1, each), 1))
        time_s = np.arange(len(position), dtype=np.float64) / 100
        bursts = self.measure(position, time_s, self.scene.channel.reference_echo)
        return Reference(bursts, position)

    def beacons(self) -> Iterator[Reference]:
        """The reference tags' bursts through all of the scene's track, as free clocks need them."""
        scene, tags = self.scene, self.site.reference_tags
        end_s = Tracks(scene, self._seed).at(np.array([scene.track.bursts - 1]))[0].time_s[0]
        count = math.ceil(end_s * scene.crystals.beacon_hz + 1) * len(tags)
        require(count <= MAX_BURSTS, "track", f"would take over {MAX_BURSTS:,} beacons")
        ids, places = (
            np.array([t.id for t in tags], np.uint32),
            np.array([t.position for t in tags]),
        )
        for start in range(0, count, self._step):
            turn = np.arange(start, min(start + self._step, count))
            periods = turn / len(tags) + self._random.uniform(0, 2 * BEACON_JITTER, len(turn))
            time_s, which = periods / scene.crystals.beacon_hz, turn % len(tags)
            bursts = self.measure(places[which], time_s, scene.channel.reference_echo)
            yield Reference(bursts, places[which], ids[which], time_s)

    def measure(
        self,
        position: NDArray[np.float64],
        time_s: NDArray[np.float64],
        echo: float = 1.0,
        tag: ArrayLike = 0,
        heading: ArrayLike = 0.0,
    ) -> Measurements:
        """Bursts from [burst, 3] in metres at about [burst] seconds. `echo` scales all echoes.

        `tag` picks the antenna and wearer of one of the track's tags, where 0 is a plain antenna.
        `heading` is the way that it faces, in radians from x towards y. Both may be [burst].
        """
        position = np.asarray(position, np.float64)
        senders = Senders(
            np.full(len(position), tag, np.int64),
            np.full(len(position), heading, np.float64),
            np.asarray(time_s, np.float64),
        )
        known = (senders.tag >= 0) & (senders.tag <= self.scene.track.tags)
        require(known.all(), "tag", f"must be from 0 to {self.scene.track.tags}")
        step, parts = min(self._step, BATCH_LINKS // self._usual_links), []
        for start in range(0, len(position) or 1, step):
            part = slice(start, start + step)
            own = Senders(senders.tag[part], senders.heading[part], senders.time_s[part])
            parts.append(self._received(position[part], own, echo))
        return Measurements.concatenate(parts)

    def _received(
        self, position: NDArray[np.float64], senders: Senders, echo: float
    ) -> Measurements:
        scene, radio, random = self.scene, self.scene.radio, self._random
        # In a large site, x alone rules out most receivers, and cheaply.
        near = np.abs(position[:, :1] - self.receiver_position[:, 0]) <= self._range_m
        burst, receiver = np.nonzero(near)
        direct_m = np.linalg.norm(position[burst] - self.receiver_position[receiver], axis=1)
        # A receiver that also sends, as a reference tag in its own place, does not hear itself.
        itself = np.linalg.norm(position[burst] - self._typed_position[receiver], axis=1) <= MOVED_M
        audible = (direct_m <= self._range_m) & ~(itself & (senders.tag[burst] == 0))
        burst, receiver, direct_m = burst[audible], receiver[audible], direct_m[audible]
        polarisation = self._renderer.polarisation(senders)
        paths = self._tracer(position - scene.origin_m, polarisation, burst, receiver)

        sent_s = random.uniform(0, 1e-6, len(position))
        arrival_s = sent_s[burst] + self.delay_s[receiver] + direct_m / LIGHT_M_PER_S
        arrival_s += scene.hardware.jitter_ps * 1e-12 * random.normal(size=len(burst))
        if self.clocks:
            arrival_s += self.clocks.ahead_s(receiver, senders.time_s[burst])
        tap, fraction = np.divmod(arrival_s * radio.sample_rate_hz, 1)
        gain = self._counts_at_1_m * np.exp(2j * np.pi * random.random(len(burst)))
        links = Senders(senders.tag[burst], senders.heading[burst], senders.time_s[burst])
        direct_tap = self._direct_tap + fraction
        signal = self._renderer(paths, links, receiver, direct_tap, gain, echo, self._length)
        cir, start_tap, heard = self._frontend(signal, receiver)

        taps = tap - self._direct_tap + start_tap
        ticks = np.rint(taps * (radio.tick_rate_hz / radio.sample_rate_hz)).astype(np.int64)
        ticks += ((START_S + links.time_s) * radio.tick_rate_hz).astype(np.int64)
        if self.clocks:
            ticks = (ticks + self.clocks.origin[receiver]) & (
                (1 << min(radio.counter_bits, 63)) - 1
            )
        shape, columns = (len(position), len(self.delay_s)), (burst, receiver, ticks, cir)
        return Measurements.from_links(shape, *(column[heard] for column in columns))


def simulate(
    scene: Scene, path: Path, seed: int = 0, force: bool = False, labelled: bool = True
) -> int:
    """Write a recording of `scene`, and return the number of its bursts.

    `seed` draws the noise, the losses, the times of transmission and the ways that tags take.
    """
    simulator = Simulator(scene, seed)
    chunks = (
        (bursts, labels if labelled else Labels(labels.time_s, labels.tag))
        for bursts, labels in simulator.chunks()
    )
    reference = simulator.beacons() if simulator.clocks else simulator.reference()
    return write_recording(path, scene.site, chunks, reference, force)
