"""Teaches the default model a site: from its survey, from its traffic, or from both.

Traffic has no labels, so the model makes its own. It locates every burst, smooths each tag's
track, and learns from that track, which knows more than any single burst. Then it starts over.
Simulated plants and the model's memory are mixed in, so that it loses nothing that it could do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cirloc_central.locating.link_head import slot_count, uwb_share
from cirloc_shared.calibration import Calibration
from cirloc_training.fit import XLA_STEPS, Cycle, Trainer, muon
from cirloc_training.links import smoothing
from cirloc_training.links.batches import SIMULATED, Examples, Lesson, Source, mixed_batch
from cirloc_training.links.fits import Floats, near, place_shares
from cirloc_training.links.memory import Memory
from cirloc_training.links.model import LinkModel
from cirloc_training.links.observations import LEAST_LINKS, Observations
from cirloc_training.links.simulated import simulated_examples
from cirloc_training.simulator import plant_around

BATCH = 128
SIMULATED_BURSTS, VALIDATION_BURSTS = 24, 8  # of each batch
ROUND_STEPS = 250
"""After so many steps, the traffic is labelled afresh."""
LEARNING_RATE, WEIGHT_DECAY, MAP_DECAY = 2.5e-3, 0.05, 0.05
STEPS_A_PLANT, MOST_PLANTS, BURSTS_A_PLANT = 200, 30, 500
AROUND_M = np.mgrid[-3:3.1:0.5, -3:3.1:0.5, :1].reshape(3, -1).T.astype(np.float32)
LAST_SHARE, LAST_RATE = 0.3, 0.5
"""So many of the steps, at this share of the learning rate, learn the validation stretches too."""

SURVEY = Lesson(radius=0.0, own_share=0.98, mapped_share=0.7, jitter_m=0.15, shadow_share=0.5)
VALIDATION = Lesson(position=0.0, link=0.0, radius=2.0)
"""The radius is learned where the errors are those of bursts that have not been learned."""
TRAFFIC = Lesson(
    radius=0.0,
    blur_m2=0.002,
    own_share=0.98,
    mapped_share=0.9,
    teaches_map=False,
    jitter_m=0.1,
    shadow_share=0.3,
)
UWB_BLUR_M2 = 0.0002
"""No link's error is learned as less than the labels' blur, and UWB links err by centimetres."""


@dataclass(frozen=True, slots=True)
class Course:
    survey: Observations
    validation: Observations
    traffic: Observations  # all on tracks
    memory: Memory | None
    steps: int
    minutes: float | None
    checkpoints: tuple[Path, Path]  # of the first steps and of the last


def default_steps(surveyed: int, unlabelled: int) -> int:
    """A larger recording is mostly a denser one, which needs fewer passes.

    Traffic gets fewer than a survey, since a model then begins to learn its own errors.
    """
    steps = max(50 * math.isqrt(surveyed), 25 * math.isqrt(unlabelled))
    return min(max(steps, 500), 12_000)


def self_labelled(model: LinkModel, traffic: Observations) -> Observations:
    """With each burst's place on its tag's smoothed track."""
    position = smoothing.smooth(traffic.bursts.tag, traffic.time_s, model.locate(traffic))
    return replace(traffic, position=position.astype(np.float32))


def teach(model: LinkModel, course: Course, has_improved: Callable[[], bool]) -> int:
    """Train `model`, and return the number of steps that it took; 0 if they did no good.

    `has_improved` is asked once, while the model has not yet learned the validation stretches.
    """
    card, manifest = model.card, model.card.manifest

    def source(seen: Observations, lesson: Lesson, calibrated: bool = False) -> Source:
        own = replace(manifest, calibration=Calibration()) if calibrated else manifest
        # Where a tag has rested, it must not outweigh the places that it has only passed.
        summed = np.cumsum(np.sqrt(place_shares(seen.bursts.tag, seen.position)))
        examples = Examples.of(seen, own, card.radio)
        less_m2 = max(lesson.blur_m2 - UWB_BLUR_M2, 0) * uwb_share(manifest)
        lesson = replace(lesson, blur_m2=lesson.blur_m2 - less_m2)
        return Source(examples, seen.windows, lesson, summed / summed[-1])

    if len(course.survey):
        model.cover(np.concatenate([course.survey.position, course.validation.position]))
    # Three links may fit a whole valley of places, and the map must reach wherever they land.
    few = course.survey.position[course.survey.bursts.links() == LEAST_LINKS]
    if len(few := np.unique(few.round(), axis=0)):
        model.cover((few[:, None] + AROUND_M).reshape(-1, 3))
    steady = [(_rehearsal(model, course.steps), SIMULATED_BURSTS)]
    if len(course.validation):
        steady.append((source(course.validation, VALIDATION), VALIDATION_BURSTS))
    traffic = self_labelled(model, course.traffic) if len(course.traffic) else course.traffic
    kinds = [(course.survey, SURVEY, False)]
    if course.memory:
        visited = np.concatenate([course.survey.position, traffic.position])
        kinds += [(seen, lesson, True) for seen, lesson in _recalled(course.memory, visited)]
    kinds = [kind for kind in kinds if len(kind[0])]
    room = BATCH - sum(count for _, count in steady)
    *counts, traffic_count = _shares(room, [*(seen for seen, _, _ in kinds), course.traffic])
    steady += [(source(*kind), count) for kind, count in zip(kinds, counts, strict=True)]
    self_taught: list[tuple[Source, int]] = []

    def relabel() -> None:
        if traffic_count:
            labelled = self_labelled(model, course.traffic)
            self_taught[:] = [(source(labelled, TRAFFIC), traffic_count)]

    xla = card.encoder is None and course.steps >= XLA_STEPS
    trainer = Trainer(model.network, muon(WEIGHT_DECAY, MAP_DECAY), card.seed, xla)
    round_steps = max(ROUND_STEPS, len(course.traffic) // 80) if traffic_count else 1

    def run(title: str, steps: int, rate: float, checkpoint: Path) -> None:
        minutes = course.minutes and course.minutes * steps / course.steps
        cycle = Cycle(steps, rate, minutes, checkpoint, round_steps)
        trainer.run(cycle, lambda random: mixed_batch(steady + self_taught, random), title, relabel)

    last = int(LAST_SHARE * course.steps) if len(course.validation) else 0
    run("training", course.steps - last, LEARNING_RATE, course.checkpoints[0])
    if not has_improved():
        return 0
    if last:  # the stretches would stay holes in the map
        steady[1] = source(course.validation, replace(SURVEY, radius=2.0)), VALIDATION_BURSTS
        run("finishing", last, LAST_RATE * LEARNING_RATE, course.checkpoints[1])
    return trainer.steps


def _rehearsal(model: LinkModel, steps: int) -> Source:
    """Simulated plants about the site's receivers, with what a survey lacks, such as wearers."""
    manifest, count = model.card.manifest, min(MOST_PLANTS, steps // STEPS_A_PLANT + 2)
    scenes = (plant_around(manifest.site, seed, BURSTS_A_PLANT) for seed in range(count))
    return Source(*simulated_examples(scenes, slot_count(manifest)), SIMULATED)


def _recalled(memory: Memory, visited: Floats) -> list[tuple[Observations, Lesson]]:
    """The hall may have changed, so where the new recordings go, they alone teach the map."""
    again, seen = near(memory.seen.position, visited), memory.seen
    return [
        (seen[memory.surveyed & again], replace(SURVEY, mapped_share=0.0)),
        (seen[memory.surveyed & ~again], SURVEY),
        (seen[~memory.surveyed & ~again], TRAFFIC),
    ]


def _shares(bursts: int, parts: list[Observations]) -> list[int]:
    """How many of a batch's `bursts` each part gives: by the root of its size, and one at least."""
    roots = np.sqrt([len(part) for part in parts])
    return [math.ceil(each) for each in bursts * roots / roots.sum()]
