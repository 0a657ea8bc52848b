"""Training batches, with the faults that recordings and simulations lack."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.link_head import HEARD, KNOWN, RANGE, TAP, USUAL, HeadInputs
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Columns
from cirloc_shared.preparation import LEVEL_RANGE_DB
from cirloc_training.links.fits import Floats
from cirloc_training.links.observations import LEAST_LINKS, Observations, PreparedWindows
from cirloc_training.links.shadows import cast_shadows

LOST_SHARE = 0.8
"""The most that a burst loses of its links. Most lose next to none."""
MISTIMED_SHARE = 0.004
"""Of the links, which get a wild time."""
GAIN_DB, ODD_GAIN_DB, ODD_GAIN_SHARE = 1.0, 8.0, 0.02
KNOWN_HEIGHT_SHARE = 0.15
DETOUR_M, DETOUR_DB, DETOUR_LINKS = 2.0, 8.0, 0.6
"""A detour's mean length, its largest loss, and the largest share of a burst's links with one."""
INT8_BURSTS = 200

Batch = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Lesson:
    """What a kind of burst teaches, and how it is varied."""

    position: float = 1.0  # the weights of the four losses
    link: float = 1.0
    radius: float = 1.0
    z_radius: float = 0.0  # a survey keeps to one height, which is easily learned by heart
    blur_m2: float = 0.0  # the labels' variance
    offset_taps: float = 0.0  # the most by which the receivers' timing offsets scatter
    detour_share: float = 0.0  # of the bursts, in which some links look clear but come late
    shadow_share: float = 0.0  # of the bursts, whose links on one side come from other places
    own_share: float = 1.0  # of the links, whose receivers are known by what has been learned
    mapped_share: float = 1.0  # of the bursts, which use the place map
    teaches_map: bool = True  # with its own labels, a model would map its own errors
    jitter_m: float = 0.0  # of the rough position


SIMULATED = Lesson(z_radius=1.0, offset_taps=0.09, detour_share=0.35, own_share=0.0)


@dataclass(frozen=True, slots=True)
class Examples(Columns):
    """Bursts as the head takes them, with their labels."""

    window: NDArray[np.int32]  # [burst, slot], rows of some `PreparedWindows`
    receiver: NDArray[np.int16]  # [burst, slot]
    links: NDArray[np.float32]  # [burst, slot, channel]
    burst: NDArray[np.float32]  # [burst, channel]
    radio: NDArray[np.float32]  # [burst, trait]
    truth: NDArray[np.float32]  # [burst, 3]

    @classmethod
    def of(cls, seen: Observations, manifest: Manifest, radio: Sequence[float]) -> "Examples":
        offset_s = manifest.calibration.offsets(manifest.site)
        bursts, inputs = HeadInputs(replace(manifest, traits={}))(seen.bursts, offset_s)
        radios = np.tile(np.array(radio, np.float32), (len(seen), 1))
        return cls(
            bursts.latents, bursts.receiver, inputs["links"], inputs["burst"], radios, seen.position
        )

    @property
    def distance_m(self) -> Floats:
        """[burst, slot]"""
        apart: Floats = np.linalg.norm(self.links[..., :RANGE] - self.truth[:, None], axis=2)
        return apart

    def in_slots(self, slots: int) -> "Examples":
        """With just so many slots. Those that are cut off must be empty."""

        def fitted(column: NDArray[Any]) -> NDArray[Any]:
            wide = np.zeros((len(column), slots, *column.shape[2:]), column.dtype)
            wide[:, : column.shape[1]] = column[:, :slots]
            return wide

        window, receiver, links = fitted(self.window), fitted(self.receiver), fitted(self.links)
        return replace(self, window=window, receiver=receiver, links=links)


@dataclass(frozen=True, slots=True)
class Source:
    """Examples that teach one lesson."""

    examples: Examples
    windows: PreparedWindows
    lesson: Lesson
    # [burst], the running sum of the chances of being drawn, up to 1; None for even chances
    summed_chance: NDArray[np.float64] | None = None

    def draw(self, count: int, random: np.random.Generator) -> Batch:
        lesson, drawn = self.lesson, self._some(count, random)
        links, burst, shape = drawn.links, drawn.burst, drawn.receiver.shape

        moved: Floats | float = 0.0
        if lesson.shadow_share:
            others = self._some(count, random)
            moved = cast_shadows(drawn, others, self.windows, lesson.shadow_share, random)

        loss = LOST_SHARE * random.random((count, 1)) ** 5
        heard = links[..., HEARD] * (random.random(shape) >= loss)
        enough = heard.sum(axis=1) >= LEAST_LINKS
        links[enough, :, HEARD] = heard[enough]

        scatter_m = (
            lesson.offset_taps * (burst[:, TAP, None] + 0.4) * random.random((count, 1)) ** 2
        )
        wild_m = 3 * random.standard_cauchy((count, 1)).clip(-50, 50)
        links[..., RANGE] += random.normal(size=shape) * scatter_m
        links[..., RANGE] += (random.random(shape) < MISTIMED_SHARE) * wild_m

        facts = self.windows.facts[drawn.window].astype(np.float32)
        gain_db = np.where(random.random(shape) < ODD_GAIN_SHARE, ODD_GAIN_DB, GAIN_DB)
        facts[..., 0] += random.normal(size=shape) * gain_db / LEVEL_RANGE_DB + moved

        distance_m = drawn.distance_m
        farness = distance_m / np.average(distance_m, 1, links[..., HEARD], keepdims=True)
        chance = (random.random((count, 1)) < lesson.detour_share) * random.random((count, 1))
        detour = random.random(shape) < DETOUR_LINKS * chance * farness
        links[..., RANGE] += detour * random.exponential(DETOUR_M, shape)
        facts[..., 0] -= detour * random.uniform(0, DETOUR_DB / LEVEL_RANGE_DB, shape)

        told = random.random(count) < KNOWN_HEIGHT_SHARE
        burst[told, USUAL:KNOWN], burst[told, KNOWN] = drawn.truth[told, 2:], 1

        losses = (lesson.position, lesson.link, lesson.radius, lesson.z_radius)
        weights = (*losses, lesson.blur_m2, lesson.teaches_map)
        own = random.random(shape) < lesson.own_share
        return {
            "features": self.windows.features[drawn.window].astype(np.float32),
            "facts": facts,
            "radio": drawn.radio,
            "receiver": np.where(own, drawn.receiver, -1).astype(np.int32),
            "links": links,
            "burst": burst,
            "mapped": (random.random(count) < lesson.mapped_share).astype(np.float32),
            "jitter_m": random.standard_normal((count, 2), np.float32) * lesson.jitter_m,
            "truth": drawn.truth,
            "lesson": np.tile(np.array(weights, np.float32), (count, 1)),
        }

    def _some(self, count: int, random: np.random.Generator) -> Examples:
        if self.summed_chance is None:
            return self.examples[random.choice(len(self.examples), count)]
        # Given the chances, `random.choice` would add them all up anew at every step.
        return self.examples[self.summed_chance.searchsorted(random.random(count), "right")]


def mixed_batch(sources: Sequence[tuple[Source, int]], random: np.random.Generator) -> Batch:
    """So many bursts of each source."""
    parts = [source.draw(count, random) for source, count in sources]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def encoder_examples(examples: Examples, windows: PreparedWindows) -> Batch:
    """Inputs of the encoder from all over `examples`, which set its int8 scales."""
    drawn = examples[np.random.default_rng(0).integers(len(examples), size=INT8_BURSTS)]
    burst, slot = np.nonzero(drawn.links[..., HEARD])
    chosen = windows[drawn.window[burst, slot]]
    inputs: Batch = {
        "features": chosen.features,
        "facts": chosen.facts,
        "radio": drawn.radio[burst],
    }
    return {name: values.astype(np.float32) for name, values in inputs.items()}
