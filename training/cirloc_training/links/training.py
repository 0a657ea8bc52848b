"""`cirloc train` for the default model: calibrate, teach, check, and keep the better model."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cirloc_central.locating.link_head import slot_count
from cirloc_central.locating.link_map import draw_link_map
from cirloc_shared.bundle import Manifest, sha256
from cirloc_shared.calibration import Calibration
from cirloc_shared.columns import Fixes
from cirloc_shared.files import atomic
from cirloc_shared.preparation import LINK_TAPS
from cirloc_shared.quiet import silenced
from cirloc_shared.recording import Labels, Recording, write_recording
from cirloc_training.card import CARD, SAMPLE, Card
from cirloc_training.labelled import require_near_origin, thinned
from cirloc_training.links import shipped, smoothing
from cirloc_training.links.batches import Examples, encoder_examples
from cirloc_training.links.material import Choice, Material, labelled_chunks
from cirloc_training.links.memory import Memory
from cirloc_training.links.observations import Observations
from cirloc_training.links.offsets import Witnesses
from cirloc_training.links.radio import describe_radio
from cirloc_training.links.site_calibration import calibrated, sample_size
from cirloc_training.model import Model
from cirloc_training.plan import history, require_tunable, same_site
from cirloc_training.settings import Settings

if TYPE_CHECKING:
    from cirloc_training.links.model import LinkModel

log = logging.getLogger(__name__)

RADIO_BURSTS = 500
SAMPLE_TAPS, LEAST_SAMPLE = 2_000_000, 200
MAP_CELLS, LEAST_CELL_M = 21, 0.5
"""Nearly all of a receiver's links end within so many cells of the place map."""


def train_by_link(
    recordings: Sequence[Recording],
    out: Path,
    settings: Settings,
    parent: Card | None,
    encoder: Any,
    force: bool,
) -> Model:
    """As `train`, whose recordings are open and whose `parent` is read."""
    started = time.monotonic()
    choice = Choice.of(recordings, settings.holdout)
    card = _first_card(recordings, choice, settings, parent)
    material = Material.read(recordings, choice, card.manifest.preparation)
    card = _with_geometry(card, material, parent)
    memory = None
    if parent and settings.start_from and same_site(parent.manifest.site, card.manifest.site):
        memory = Memory.read(settings.start_from, parent.manifest.site, card.manifest.site)

    # TensorFlow takes seconds to load, so mistakes in the input are found first.
    model = _first_model(card, settings, encoder)
    _calibrate(model, material, parent if memory else None)
    key = sha256(repr((version("cirloc"), card, settings)).encode())[:8]
    first, last = (out.resolve().with_name(f"{out.name}.{key}.resume-{i}.npz") for i in (1, 2))
    learned = _teach_and_check(model, material, memory, settings, (first, last))
    model.card = replace(model.card, seconds=time.monotonic() - started)

    with atomic(out, force, CARD) as draft:
        model.write(draft)
        learned.write(draft)
        _write_sample(draft / SAMPLE, model, recordings, choice)
    first.unlink(missing_ok=True)
    last.unlink(missing_ok=True)
    return model


def _first_card(
    recordings: Sequence[Recording], choice: Choice, settings: Settings, parent: Card | None
) -> Card:
    site, rows = recordings[0].site, choice.all_rows()
    if parent:
        require_tunable(parent, settings, site)
    assert site.positions is not None
    require_near_origin(site.positions)
    if parent and (settings.head_only or same_site(parent.manifest.site, site)):
        preparation, radio = parent.manifest.preparation, parent.radio
    else:
        cir: list[Any] = [np.zeros((0, site.radio.taps, 2), np.int16)]
        cir += [
            each.windows for each, _ in labelled_chunks(recordings, thinned(rows, RADIO_BURSTS))
        ]
        preparation, radio = describe_radio(site.radio, np.concatenate(cir))
    seen = history(recordings, rows, parent)
    manifest = Manifest(site, "default", "none", preparation, Calibration(), trained_on=seen)
    latents = shipped.LATENTS if settings.latents is None else settings.latents
    return Card(
        replace(manifest, format=Manifest.FORMAT),
        parent.latents if parent else latents,
        encoder=parent.encoder if parent else None,
        seed=settings.seed,
        radio=radio,
        format=Card.FORMAT,
    )


def _with_geometry(card: Card, material: Material, parent: Card | None) -> Card:
    """With a place map if there is a survey, and its height if the model knows no other tags."""
    manifest, receivers = card.manifest, card.manifest.site.positions
    assert receivers is not None
    if parent and same_site(parent.manifest.site, manifest.site):
        manifest = replace(manifest, found_height_m=parent.manifest.found_height_m)
        card = replace(card, manifest=manifest, cell_m=parent.cell_m)
    if card.cell_m or not len(material.survey):
        return card
    # A receiver hears about as far as the others that hear the same bursts.
    bursts = material.survey.bursts
    places = receivers[bursts.receiver[:, 1:], :2] - receivers[bursts.receiver[:, :1], :2]
    reach_m = np.quantile(np.abs(places).max(axis=2)[bursts.heard[:, 1:]], 0.98)
    if not len(material.traffic) and not parent:
        height_m = round(float(np.median(material.survey.position[:, 2])), 3)
        manifest = replace(manifest, found_height_m=height_m)
    return replace(card, manifest=manifest, cell_m=max(LEAST_CELL_M, round(reach_m / MAP_CELLS, 2)))


def _first_model(card: Card, settings: Settings, encoder: Any) -> "LinkModel":
    with silenced():
        import keras

        from cirloc_training.links.model import LinkModel
        from cirloc_training.networks.encoders import build_trunk

    keras.utils.set_random_seed(settings.seed)
    if encoder is not None:
        trunk, card = build_trunk(encoder, (LINK_TAPS, 3), card)
    model = Model.untrained(card)
    assert isinstance(model, LinkModel)
    if settings.start_from:
        parent = Model.read(settings.start_from)
        assert isinstance(parent, LinkModel)
        model.start_as(parent, settings.head_only)
    else:
        model.start_as_shipped()
    if encoder is not None:
        model.network.encoder.trunk.set_weights(trunk.get_weights())
    return model


def _calibrate(model: "LinkModel", material: Material, parent: Card | None) -> None:
    site = model.card.manifest.site

    def witnesses(seen: Observations, labelled: bool, most: int) -> Witnesses:
        seen = seen[np.random.default_rng(0).permutation(len(seen))[:most]]
        return Witnesses(model.encode(seen), seen.position.astype(float) if labelled else None)

    reference = witnesses(material.reference, True, len(material.reference))
    others = [witnesses(material.survey, True, sample_size(site))]
    others.append(witnesses(material.traffic, False, sample_size(site)))
    earlier = parent.manifest if parent else None
    manifest = calibrated(model.manifest, model.run_head, reference, others, earlier)
    model.card = replace(model.card, manifest=replace(manifest, traits={}))
    for name in set(site.names) - set(manifest.calibration.offset_s):
        log.warning("receiver %r heard none of these bursts; is it dead?", name)


def _teach_and_check(
    model: "LinkModel",
    material: Material,
    memory: Memory | None,
    settings: Settings,
    checkpoints: tuple[Path, Path],
) -> Memory:
    """Leave `model` as the better of what it was and what it learns. Return what to remember."""
    from cirloc_training.links.checks import LEAST_COVERED, Scores, covered_share
    from cirloc_training.links.teaching import Course, default_steps, self_labelled, teach

    site, traffic = model.card.manifest.site, material.traffic
    assert site.positions is not None
    traffic = traffic[smoothing.on_tracks(traffic.bursts.tag, traffic.time_s)]
    if len(material.traffic):
        covered = (
            covered_share(site.positions, self_labelled(model, traffic).position)
            if len(traffic)
            else 0
        )
        log.info("the traffic's tracks cover %.0f%% of the floor", 100 * covered)
        if covered < LEAST_COVERED:
            log.info("that teaches nothing: tags must move, and send once a second or more")
            traffic = traffic[np.zeros(0, int)]

    start, steps, planned = model.network.named_weights(), 0, 0
    scores = Scores.of(model, material.validation, material.left_out)

    def has_improved() -> bool:
        nonlocal scores
        new = Scores.of(model, material.validation, material.left_out)
        log.debug("before: %s; after: %s", scores, new)
        # Traffic that did not teach is no judge either.
        better = (new if len(traffic) else replace(new, traffic_misfit=None)).beat(scores)
        scores = new if better else scores
        return better

    if len(material.survey) or len(traffic):
        planned = settings.steps or default_steps(len(material.survey), len(traffic))
        counts = f"{len(material.survey):,} labelled and {len(traffic):,} other bursts"
        log.info("training on %s", counts)
        taught = (material.survey, material.validation, traffic, memory)
        steps = teach(model, Course(*taught, planned, settings.minutes, checkpoints), has_improved)
        if not steps:
            model.network.load(start)

    accuracy_m = {"validation": scores.survey_error_m, "traffic": scores.traffic_error_m}
    manifest = replace(
        model.card.manifest,
        accuracy_m={name: value for name, value in accuracy_m.items() if value},
        link_map=_link_map(model, material),
    )
    model.card = replace(model.card, manifest=manifest, steps=steps, planned_steps=planned)
    seen = max(material.survey, material.traffic, key=len)
    if not model.examples:
        examples = Examples.of(seen, manifest, model.card.radio)
        model.examples = encoder_examples(examples, seen.windows)

    parts = [Memory.of(material.survey, manifest, surveyed=True)]
    if len(traffic) and steps:
        parts.append(Memory.of(self_labelled(model, traffic), manifest, surveyed=False))
    if memory:
        visited = np.concatenate([each.seen.position for each in parts])
        parts.append(memory.outside(visited))
    return Memory.mixed(parts, site)


def _link_map(model: "LinkModel", material: Material) -> dict[str, tuple[str, ...]]:
    """Of this run's bursts alone, since an earlier model's may show a hall that has changed."""
    parts = [material.survey, material.validation, material.traffic, material.left_out]
    fixes = Fixes.concatenate([model.locate(part) for part in parts if len(part)])
    tag = np.concatenate([part.bursts.tag for part in parts])
    return draw_link_map(model.card.manifest, tag, fixes)


def _write_sample(
    path: Path, model: "LinkModel", recordings: Sequence[Recording], choice: Choice
) -> None:
    """Bursts for `split-model` to check its work on. With no survey, the model labels them."""
    site = model.card.manifest.site
    most = max(LEAST_SAMPLE, SAMPLE_TAPS // (slot_count(model.manifest) * site.radio.taps))
    surveyed = any(len(rows) for rows in choice.survey)
    chunks = []
    for bursts, labels in labelled_chunks(
        recordings, thinned(choice.survey if surveyed else choice.traffic, most)
    ):
        position = labels.position if surveyed else model(bursts).position.astype(float)
        assert position is not None
        kept = np.isfinite(position[:, 0])
        nobody = np.zeros(np.count_nonzero(kept), np.uint32)  # tags may be people
        chunks.append((bursts[kept], Labels(np.zeros(len(nobody)), nobody, position[kept])))
    write_recording(path, site, chunks)
