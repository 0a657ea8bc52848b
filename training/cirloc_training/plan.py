"""Decides what a training run will build, before TensorFlow is loaded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cirloc_shared.bundle import Manifest
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.site import Site
from cirloc_shared.site_changes import unmoved
from cirloc_training.calibration import calibrate
from cirloc_training.card import Card
from cirloc_training.centralized.table import DESIGNS
from cirloc_training.labelled import Labelled, landmarks
from cirloc_training.settings import DEFAULT_LATENTS, Settings, recipe
from cirloc_training.splits import Rows, seen, trained_on


def plan(survey: Labelled, settings: Settings, parent: Card | None) -> Card:
    """The card of the model to be trained. `parent` is that of `settings.start_from`."""
    site = survey.recordings[0].site
    arch, latents = _architecture(settings, parent, site)
    area, height_m, frame = survey.extent()
    calibration = calibrate(survey.recordings, survey.rows("train"))
    places, reach_m = survey.positions()[:, :2], 0.0
    if parent and parent.manifest.area and same_site(parent.manifest.site, site):
        places, reach_m = np.concatenate([places, parent.landmarks]), parent.reach_m
        corners = np.array([*area, *parent.manifest.area])
        area, frame = (tuple(corners.min(0).tolist()), tuple(corners.max(0).tolist())), parent.frame
        if parent.manifest.height_m is None:
            height_m = None
    if height_m is not None:
        frame = replace(frame, centre=(*frame.centre[:2], height_m))
    preparation = recipe(arch, latents).preparation
    manifest = Manifest(site, arch, "none", preparation, calibration, area, height_m)
    encoder = parent.encoder if parent else None
    rows = survey.rows("train", "validation")
    marks, gap_m = landmarks(places)
    manifest = replace(manifest, trained_on=history(survey.recordings, rows, parent))
    return Card(manifest, latents, frame, marks, gap_m + reach_m, encoder, seed=settings.seed)


def same_site(before: Site, after: Site) -> bool:
    return len(unmoved(before, after)) >= 3


def _architecture(settings: Settings, parent: Card | None, site: Site) -> tuple[str, int]:
    arch, latents = settings.arch or "default", settings.latents
    if parent is None:
        if arch in DESIGNS and latents:
            raise CirlocError(f"--latents: {arch} is centralized, and has no latents")
        return arch, 0 if arch in DESIGNS else DEFAULT_LATENTS if latents is None else latents
    require_tunable(parent, settings, site)
    return parent.manifest.arch, parent.latents


def require_tunable(parent: Card, settings: Settings, site: Site) -> None:
    before, where = parent.manifest, settings.start_from
    if settings.arch not in (None, before.arch) or settings.latents not in (None, parent.latents):
        raise CirlocError(
            f"{where} has --arch {before.arch} and --latents {parent.latents}, "
            "which fine-tuning cannot change"
        )
    if before.arch in DESIGNS:
        raise CirlocError(f"{where} is centralized; only distributed models are fine-tuned")
    if differences := before.site.radio.differences(site.radio):
        raise CirlocError(
            f"the recording is from another radio than {where}: {'; '.join(differences)}"
        )
    if (before.site.positions is None) != (site.positions is None):
        raise CirlocError(f"either {where} or the recording lacks the receivers' coordinates")


def history(
    recordings: Sequence[Recording], rows: Sequence[Rows], parent: Card | None
) -> dict[str, str]:
    """`Manifest.trained_on` for a model that has seen these rows, and all that `parent` has."""
    entries = dict(parent.manifest.trained_on) if parent else {}
    for recording, own in zip(recordings, rows, strict=True):
        entries |= trained_on(recording, np.union1d(own, np.flatnonzero(seen(recording, entries))))
    return entries
