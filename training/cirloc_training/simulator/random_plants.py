"""Random plants, to train models that work in any of them.

The shipped models are trained on these. Any change here changes what rebuilding them gives.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from cirloc_shared.schema import require
from cirloc_shared.site import Point, Radio, Receiver, ReferenceTag, Site
from cirloc_training.simulator.layouts import (
    LOW_CEILING_M,
    FloorPlan,
    grid_receivers,
    log_uniform,
    wall_receivers,
)
from cirloc_training.simulator.scene import (
    FIRST_REFERENCE_ID,
    MAX_SIDE_M,
    NARROWEST_SHARE,
    Scene,
)
from cirloc_training.simulator.settings import Antennas, Channel, Faults, Hardware, Track

Doubles = NDArray[np.float64]

TAGS, RATE_HZ = 100, 0.02
"""So many tags, blinking so seldom, send from unrelated places."""
UWB_HZ = 400e6
"""A radio of more bandwidth is UWB."""
FAULT_SHARE = 0.07
"""Of the sites, which have each fault."""
HEARING_RECEIVERS = 24
"""In a larger site the range is cut, so that a burst reaches about this many at most."""
HALL_M = 70.0
"""A user's site is cut into halls of about this length, half of the time."""


def random_plant(seed: int, bursts: int = 500, radio: Radio | None = None) -> Scene:
    """A random site, from a flat to several halls, with its own radio unless `radio` is given."""
    random = np.random.default_rng([seed, *b"plant"])
    size, halls, places = _building(random)
    own_radio = _radio(random)
    receivers = tuple(Receiver(str(i), _point(place)) for i, place in enumerate(places))
    scene = _plant(random, radio or own_radio, receivers, np.zeros(3), size, halls, bursts)
    heights = np.minimum(random.uniform(1.5, 4, 4), size[2] - 0.3)
    spots = np.column_stack([random.uniform(0.15, 0.85, (4, 2)) * size[:2], heights])[:, None]
    low, high = scene.box_corners.transpose(1, 0, 2)
    free = spots[~((spots > low) & (spots < high)).all(axis=2).any(axis=1), 0]
    references = (ReferenceTag(i, _point(at)) for i, at in enumerate(free, FIRST_REFERENCE_ID))
    return replace(scene, reference_tags=tuple(references), name=f"random plant {seed}")


def plant_around(site: Site, seed: int, bursts: int = 500) -> Scene:
    """A random plant with the radio and the receivers of `site`, in its frame."""
    random, places = np.random.default_rng([seed, *b"around"]), site.positions
    require(places is not None, "receivers", "a plant can be simulated only around coordinates")
    assert places is not None
    low, high = places.min(axis=0), places.max(axis=0)
    span_m = (high - low).max()
    problem = f"they span {span_m:,.0f} m, and a simulated plant at most {0.9 * MAX_SIDE_M:,.0f} m"
    require(span_m <= 0.9 * MAX_SIDE_M, "receivers", problem)
    # Receivers hang on the walls or stand well inside them. Those in one line get a corridor.
    margin = log_uniform(random, 0.1, min(6, 0.5 + span_m / 10)) * random.uniform(0.7, 1.3, (2, 2))
    margin = np.maximum(margin, (random.uniform(2.5, 5) - (high - low)[:2]) / 2)
    floor_m = min(site.z_range_m[0], low[2])
    if site.floor_m is None and low[2] <= 0:  # the site only bounds its floor
        floor_m = random.uniform(floor_m, low[2] - 2)
    above_m = log_uniform(random, 0.1, 3) if site.ceiling_m is None else site.ceiling_m - high[2]
    height_m = max(high[2] + max(above_m, 0) - floor_m, 2.0)
    origin = np.append(low[:2] - margin[0], floor_m)
    size = np.append((high - low)[:2] + margin.sum(axis=0), height_m)
    halls = min(max(1, round(size[0] / HALL_M)), 8) if random.random() < 0.5 else 1
    radio = replace(site.radio, clocks="shared")  # a model is given times on one clock
    scene = _plant(random, radio, site.receivers, origin, size, halls, bursts)
    return replace(scene, name=f"random plant {seed} around {site.name}")


def _plant(
    random: Generator,
    radio: Radio,
    receivers: tuple[Receiver, ...],
    origin: Doubles,
    size: Doubles,
    halls: int,
    bursts: int,
) -> Scene:
    places = np.array([receiver.position for receiver in receivers])
    hardware = _hardware(random, radio)
    channel = _channel(random, size, places)
    top_m = min(2.0, size[2] - 0.2)
    track = Track(
        "roam",
        height_m=(0.8 + top_m) / 2,
        height_swing_m=(top_m - 0.8) / 2,
        bursts=bursts,
        tags=TAGS,
        speed_m_per_s=2.5,
        rate_hz=RATE_HZ,
        worn_share=float(np.clip(random.uniform(-0.15, 0.95), 0, 1)),
        odd_height_share=random.uniform(0, 0.25),
    )
    return Scene(
        size_m=_point(size),
        origin_m=_point(origin),
        radio=radio,
        receivers=receivers,
        reference_tags=(),
        obstacles=FloorPlan(random, origin, size, places).furnish(halls),
        channel=channel,
        antennas=_antennas(random),
        hardware=hardware,
        faults=_faults(random, channel.snr_db),
        track=track,
        coordinate_error_m=log_uniform(random, 0.005, 0.05),
        site_seed=int(random.integers(2**31)),
    )


def _building(random: Generator) -> tuple[Doubles, int, Doubles]:
    """Its size, the number of its halls, and [receiver, 3] places."""
    kind = random.choice(("flat", "corridor", "hall", "halls"), p=(0.13, 0.04, 0.73, 0.1))
    if kind == "flat":
        width_m = log_uniform(random, 6, 24)
        size = np.array([width_m, width_m * random.uniform(0.6, 1), random.uniform(2.4, 3.4)])
        return size, 1, wall_receivers(random, size, int(random.integers(4, 11)))
    if kind == "corridor":
        size = random.uniform((20, 2.5, 2.6), (70, 8, 6))
        return size, 1, wall_receivers(random, size, int(random.integers(4, 13)))
    if kind == "halls":
        halls = int(random.integers(2, 5))
        size = random.uniform((25 * halls, 30, 6), (60 * halls, 90, 13))
        return size, halls, grid_receivers(random, size, log_uniform(random, 10, 24))
    width_m = random.triangular(14, 42, 85)
    size = np.array([width_m, width_m * random.uniform(0.45, 1), random.triangular(4, 8.5, 14)])
    if random.random() < 0.3:
        spacing_m = math.sqrt(size[0] * size[1] / random.uniform(6, 24))
        return size, 1, grid_receivers(random, size, spacing_m)
    return size, 1, wall_receivers(random, size, round(random.triangular(4, 12, 20)))


def _radio(random: Generator) -> Radio:
    kind = random.choice(("middle", "uwb", "any"), p=(1 / 2, 1 / 3, 1 / 6))
    if kind == "uwb":
        bandwidth_hz = 499.2e6 if random.random() < 0.7 else random.uniform(500e6, 1000e6)
    elif kind == "middle":
        bandwidth_hz = 80e6 if random.random() < 0.25 else log_uniform(random, 40e6, 160e6)
    else:
        bandwidth_hz = log_uniform(random, 20e6, 1000e6)
    oversampling = log_uniform(random, *((1.1, 2) if random.random() < 0.8 else (1, 4)))
    if bandwidth_hz == 499.2e6 and random.random() < 0.7:
        oversampling = 2
    carriers_hz = (3.9936e9, 4.4928e9, 6.4896e9, 7.9872e9)
    if bandwidth_hz < UWB_HZ:
        carriers_hz = (2.44e9, 2.44e9, log_uniform(random, 0.9e9, 4e9), random.uniform(5e9, 6e9))
    taps = round(
        log_uniform(random, *_pick(random, ((32, 128), 0.8), ((8, 16), 0.12), ((16, 32), 0.08)))
    )
    sample_rate_hz = bandwidth_hz * oversampling
    ticks_per_tap = _pick(
        random, (1, 0.4), (8, 0.1), (64, 0.4), (log_uniform(random, 20, 500), 0.1)
    )
    carrier_hz = float(random.choice(carriers_hz))
    return Radio(sample_rate_hz, sample_rate_hz * ticks_per_tap, taps, 64, carrier_hz, bandwidth_hz)


def _channel(random: Generator, size: Doubles, places: Doubles) -> Channel:
    low = size[2] < LOW_CEILING_M
    range_m = None
    if len(places) > HEARING_RECEIVERS:
        distances = np.sort(np.linalg.norm(places[:, None] - places, axis=2), axis=1)
        reached = random.integers(HEARING_RECEIVERS // 2, HEARING_RECEIVERS)
        range_m = math.hypot(np.median(distances[:, reached]), size[2])
    # Receivers are placed so that they hear the tags: the SNR is drawn for a usual link.
    usual_m = min(math.hypot(size[0], size[1]) / 2, 0.7 * (range_m or math.inf))
    snr_db = random.triangular(24, 40, 58) + 20 * math.log10(usual_m / 10)
    steel_walls, steel_roof = random.random(2) < (0, 0) if low else random.random(2) < (0.12, 0.25)
    area_m2 = size[0] * size[1]
    return Channel(
        snr_db=min(snr_db, 80),
        wall_reflection=random.uniform(0.7, 0.95) if steel_walls else random.uniform(0.25, 0.55),
        floor_reflection=random.uniform(0.3, 0.55),
        ceiling_reflection=random.uniform(0.7, 0.95) if steel_roof else random.uniform(0.25, 0.55),
        metal_reflection=min(1.0, random.uniform(0.65, 1.2)),
        roughness_m=_pick(random, (0.0, 0.6), (log_uniform(random, 0.001, 0.01), 0.4)),
        bounces=_pick(random, (3, 0.75), (4, 0.25)),
        scatter_points=round(log_uniform(random, 30, 150) * min(max(1, area_m2 / 3000), 3)),
        scatter_m2=log_uniform(random, 0.01, 0.5) if low else log_uniform(random, 0.1, 8),
        tail_db=_pick(random, (None, 0.05 if low else 0.3), (random.uniform(-16, 2), 0.7)),
        tail_decay_ns=random.uniform(8, 25) if low else log_uniform(random, 18, 130),
        people_share=max(0.0, random.uniform(-0.03, 0.15)),
        people_loss_db=random.uniform(5, 18),
        lost_share=log_uniform(random, 0.002, 0.05),
        range_m=range_m,
        reference_echo=1.0,
    )


def _antennas(random: Generator) -> Antennas:
    return Antennas(
        tag_pattern_db=max(0.0, random.uniform(-0.5, 4.5)),
        receiver_pattern_db=max(0.0, random.uniform(-3, 3.5)),
        overhead_loss_db=max(0.0, random.uniform(-12, 12)),
        tilt_deg=max(0.0, random.uniform(-30, 35)),
        tag_power_db=random.uniform(0, 4),
        body_loss_db=random.uniform(8, 23),
        body_width_deg=random.uniform(80, 180),
        body_delay_ps=max(0.0, random.uniform(-500, 500)),
    )


def _hardware(random: Generator, radio: Radio) -> Hardware:
    rate_hz = radio.sample_rate_hz
    bandwidth_hz = radio.bandwidth_hz or rate_hz / log_uniform(random, 1.1, 2.2)
    bandwidth_hz *= _pick(random, (1.0, 0.6), (random.uniform(0.85, 1.1), 0.4))
    uwb = bandwidth_hz > UWB_HZ
    pulse = _pick(
        random,
        ("sinc", 0.2),
        ("raised_cosine", 0.25),
        ("tapered", 0.2),
        ("windowed", 0.1),
        ("gaussian", 0.2 if uwb else 0.05),
        ("dw1000", 0.4 if uwb else 0.05),
    )
    # Cheap UWB chips and their antennas distort a pulse far more than narrower radios do.
    dc_block, ringing = random.uniform((0, -0.8), (0.2, 0.6)) * (1 if uwb else 0.4)
    # A short window spends a larger share of its taps before the trigger.
    lead_taps = round(random.uniform(2, max(4, min(0.3 * radio.taps, 40))))
    # A time alone is of use only where ticks are much finer than the pulse.
    alone = radio.tick_rate_hz >= 4 * rate_hz and random.random() < 1.5 * FAULT_SHARE
    return Hardware(
        pulse=pulse,
        rolloff=random.uniform(0.05, 1)
        if pulse != "raised_cosine"
        else log_uniform(random, 0.1, 1),
        pulse_bandwidth_hz=min(max(bandwidth_hz, NARROWEST_SHARE * rate_hz), rate_hz),
        dc_block=_pick(
            random, (0.0, 0.65 if uwb else 0.94), (float(dc_block), 0.35 if uwb else 0.06)
        ),
        ringing=_pick(random, (0.0, 0.6 if uwb else 0.92), (float(ringing), 0.4 if uwb else 0.08)),
        ringing_delay=random.uniform(1, 3),
        ripple_db=max(0.0, random.uniform(-0.3, 1.8)),
        ripple_deg=max(0.0, random.uniform(-2, 12)),
        gain_db=random.uniform(0, 4),
        gain_control=bool(random.random() < (0.3 if uwb else 0.1)),
        jitter_ps=log_uniform(random, 20, 150 if uwb else 300),
        trigger_share=_pick(random, (log_uniform(random, 0.1, 0.6), 0.93), (1.0, 0.07)),
        lead_taps=lead_taps,
        time_only_share=_pick(random, (1.0, 0.6), (0.4, 0.4)) if alone else 0.0,
    )


def _faults(random: Generator, snr_db: float) -> Faults:
    drawn: dict[str, Any] = {
        "dc_offset_db": random.uniform(0, 22),
        "tone_db": random.uniform(0, 18),
        "bits": _pick(random, (6, 0.6), (5, 0.1), (8, 0.3)),
        "clip_db": min(max(snr_db + random.uniform(-12, 3), 20), 80),
        "collision_share": log_uniform(random, 0.02, 0.3),
        "late_share": _pick(random, (1.0, 0.3), (log_uniform(random, 0.05, 0.5), 0.7)),
    }
    present = {key: value for key, value in drawn.items() if random.random() < FAULT_SHARE}
    return Faults(_pick(random, (1.0, 0.6), (0.4, 0.4)), **present)


def _pick(random: Generator, *options: tuple[Any, float]) -> Any:
    """One of the values in (value, weight) pairs."""
    weights = np.array([weight for _, weight in options])
    return options[random.choice(len(options), p=weights / weights.sum())][0]


def _point(place: Doubles) -> Point:
    x, y, z = place.tolist()
    return x, y, z
