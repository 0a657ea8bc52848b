"""Trains a `SiteModel` on a survey."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cirloc_shared.bundle import sha256
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic
from cirloc_shared.quiet import silenced
from cirloc_shared.recording import Recording, write_recording
from cirloc_shared.site_changes import unmoved
from cirloc_training.augmentation import Augmenter
from cirloc_training.card import CARD, SAMPLE, Card, read_card
from cirloc_training.centralized.table import DESIGNS
from cirloc_training.examples import ExampleFile, Examples, Exemplifier
from cirloc_training.labelled import Labelled, thinned
from cirloc_training.links.fits import Floats, near
from cirloc_training.model import Model
from cirloc_training.plan import plan, same_site
from cirloc_training.settings import Settings, for_tuning, recipe
from cirloc_training.splits import Rows

if TYPE_CHECKING:
    from cirloc_training.site_model import SiteModel

log = logging.getLogger(__name__)

MIN_BURSTS = 20
SAMPLE_TAPS = 4_000_000
INT8_WINDOWS = 1024
LEAST_MAX_RADIUS_M = 10.0
REPEAT_BEYOND_M = 2.0


def train_for_site(
    recordings: Sequence[Recording],
    out: Path,
    settings: Settings,
    parent: Card | None,
    encoder: Any,
    force: bool,
) -> "SiteModel":
    """As `train`, whose recordings are open and whose `parent` is read."""
    for recording in recordings:
        if recording.labels.position is None:
            raise CirlocError(
                f"{recording.path} is unlabelled, and only the default model of this release "
                "learns without labels: it needs the receivers' coordinates, no other --arch, "
                "and no --from with a model of format 1"
            )
    with ExitStack() as stack:
        survey = Labelled.of(recordings, settings.holdout, recipe(settings.arch).validation)
        card = plan(survey, settings, parent)
        beside = out.resolve()
        beside.parent.mkdir(parents=True, exist_ok=True)
        store = stack.enter_context(
            closing(ExampleFile(Exemplifier(card.manifest).shape, beside.parent))
        )
        training = _fill(store, survey, survey.rows("train"), card)
        repeated = _repeat(store, card, parent, settings.start_from, survey.positions())
        validation = _fill(store, survey, survey.rows("validation"), card)
        training = np.append(training, repeated)
        if len(training) < MIN_BURSTS or not len(validation):
            raise CirlocError(
                f"too few bursts: {len(training)} to train on and {len(validation)} to validate on "
                f"have a signal at {card.manifest.min_receivers} receivers or more"
            )
        model = _build(card, settings, encoder, store[_spaced(training, 512)])
        key = sha256(repr((version("cirloc"), model.card, settings)).encode())[:8]
        checkpoints = [beside.with_name(f"{beside.name}.{key}.resume-{i}.npz") for i in (1, 2)]
        _fit(model, settings, store, validation, checkpoints)
        with atomic(out, force, CARD) as draft:
            model.write(draft)
            most = SAMPLE_TAPS // (len(card.manifest.site.names) * card.manifest.site.radio.taps)
            sample = survey.chunks(thinned(survey.rows("train", "validation"), max(most, 200)))
            write_recording(draft / SAMPLE, card.manifest.site, sample)
    for checkpoint in checkpoints:
        checkpoint.unlink(missing_ok=True)
    return model


def _fill(store: ExampleFile, survey: Labelled, rows: Sequence[Rows], card: Card) -> Rows:
    """Add those of `rows` that can be located to `store`, and return their rows there."""
    start, exemplify = len(store), Exemplifier(card.manifest)
    for bursts, labels in survey.chunks(rows):
        examples = exemplify(bursts, labels.position)
        store.append(examples[examples.heard.sum(axis=1) >= card.manifest.min_receivers])
    return np.arange(start, len(store))


def _repeat(
    store: ExampleFile, card: Card, parent: Card | None, folder: Path | None, places: Floats
) -> Rows:
    """Add the bursts of the parent's sample that lie away from the new survey's `places`.

    Without them, fine-tuning on one area would make the model forget the others.
    """
    start, site = len(store), card.manifest.site
    if parent and folder and same_site(parent.manifest.site, site):
        kept = [each for each in site.receivers if each.name in unmoved(parent.manifest.site, site)]
        # A receiver that has moved gets a name that the sample lacks, and so has heard nothing.
        receivers = [
            r if r in kept else replace(r, name=f"moved {i}") for i, r in enumerate(site.receivers)
        ]
        then = replace(site, receivers=tuple(receivers))
        exemplify = Exemplifier(replace(card.manifest, calibration=parent.manifest.calibration))
        with Recording(folder / SAMPLE, then) as sample:
            away = np.flatnonzero(~near(sample.truth(), places, REPEAT_BEYOND_M))
            for rows, bursts in sample.chunks(away):
                examples = exemplify(bursts, sample.truth()[rows])
                store.append(examples[examples.heard.sum(axis=1) >= card.manifest.min_receivers])
    return np.arange(start, len(store))


def _spaced(rows: Rows, most: int) -> Rows:
    return rows[:: math.ceil(len(rows) / most)]


def _build(card: Card, settings: Settings, encoder: Any, sample: Examples) -> "SiteModel":
    for name, heard in zip(card.manifest.site.names, sample.heard.T, strict=True):
        if not heard.any():
            log.warning("receiver %r heard next to nothing of the survey; is it dead?", name)
    # TensorFlow takes seconds to load, so mistakes in the input are found first.
    with silenced():
        import keras

    from cirloc_training.networks.encoders import build_trunk
    from cirloc_training.site_model import SiteModel
    from cirloc_training.transfer import inherit

    keras.utils.set_random_seed(settings.seed)
    if encoder is not None:
        if not card.latents:
            raise CirlocError("an encoder of your own sets the latents of a new, distributed model")
        trunk, card = build_trunk(encoder, sample.features.shape[2:], card)
    windows = sample.features[sample.heard] if card.latents else np.empty(0)
    windows = np.random.default_rng(0).permutation(windows)[:INT8_WINDOWS].astype(np.float32)
    model = Model.untrained(card)
    assert isinstance(model, SiteModel)
    model.windows = windows
    if encoder is not None:
        model.network.encoders.trunk.set_weights(trunk.get_weights())
    if settings.start_from:
        parent = Model.read(settings.start_from)
        assert isinstance(parent, SiteModel)
        inherit(model, parent, settings.head_only)
    return model


def _fit(
    model: "SiteModel",
    settings: Settings,
    store: ExampleFile,
    validation: Rows,
    checkpoints: Sequence[Path],
) -> None:
    """Train without `validation`, scale the error radius on it, then train on all of `store`."""
    from cirloc_training.fit import XLA_STEPS, Cycle, Trainer, adam

    card, started = model.card, time.monotonic()
    how = recipe(card.manifest.arch, card.latents)
    if settings.start_from:
        before = read_card(settings.start_from).manifest.site
        how = for_tuning(how, len(store), same_site(before, card.manifest.site))
    steps = settings.steps or how.steps(len(store) - len(validation) * (not how.last_share))
    xla = card.manifest.arch not in DESIGNS and card.encoder is None and steps >= XLA_STEPS
    trainer = Trainer(model.network, adam(model.network, how.weight_decay), card.seed, xla)
    augment = Augmenter(card, Exemplifier(card.manifest).shape, how.batch)

    def run(title: str, bursts: int, share: int, rate: float, checkpoint: Path) -> None:
        cycle = Cycle(
            share, rate, settings.minutes and settings.minutes * share / steps, checkpoint
        )
        trainer.run(cycle, lambda rng: augment(store[rng.choice(bursts, how.batch)], rng), title)

    log.info("training %s in %d-D on %s bursts", card.manifest.arch, card.dims, f"{len(store):,}")
    last = int(steps * how.last_share)
    run("training", len(store) - len(validation), steps - last, how.learning_rate, checkpoints[0])
    _scale_radius(model, store[_spaced(validation, 4096)], settings.start_from is not None)
    if last:
        run("finishing", len(store), last, 0.4 * how.learning_rate, checkpoints[1])
    seconds = time.monotonic() - started
    model.card = replace(model.card, steps=trainer.steps, planned_steps=steps, seconds=seconds)


def _scale_radius(model: "SiteModel", validation: Examples, tuning: bool) -> None:
    position, radius_m = model.estimate(validation)
    error = np.hypot(*(position - validation.position)[:, :2].T)
    # The ground between a survey's lines is less familiar than the gaps along them.
    scale = (1.25 if tuning else 1.1) * float(np.quantile(error / radius_m, 0.94))
    model.network.radius_scale.assign(scale)
    most = max(LEAST_MAX_RADIUS_M, 3 * scale * float(np.quantile(radius_m, 0.99)))
    manifest = replace(
        model.manifest, max_radius_m=most, accuracy_m={"validation": float(error.mean())}
    )
    model.card = replace(model.card, manifest=manifest)
