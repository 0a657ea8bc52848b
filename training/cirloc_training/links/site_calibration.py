"""Fits the default model to a site without training: timing offsets, and the tags' usual height."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cirloc_central.locating.link_head import Arrays, LinkHead, tap_m
from cirloc_shared.bundle import Manifest
from cirloc_shared.calibration import Calibration, by_name, nan_median, receiver_effects
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import MOVED_M, Labels, Measurements, Recording
from cirloc_shared.site import HALL_HEIGHT_M, Site
from cirloc_shared.site_changes import unmoved
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.links.fits import CorrectedLinks, Floats
from cirloc_training.links.offsets import Witnesses, arrivals_m, fit_offsets

BURSTS_A_RECEIVER, LEAST_BURSTS = 60, 1500
"""A sample of so many bursts gives the offsets."""
REFERENCE_BURSTS = 100  # of each reference tag
MAX_DOUBT_TAPS, MAX_DOUBT_M = 0.25, 0.25
"""Offsets are refused if the median receiver's is in doubt by more than the sum of these."""
DROPS_M = (0.0, 0.75, 1.5, 2.5, 4.0, 6.0, 8.0)
"""Where the floor is not known, tags are tried so far below the lowest receiver."""


def sample_size(site: Site) -> int:
    return max(LEAST_BURSTS, BURSTS_A_RECEIVER * len(site.receivers))


def reference_chunks(recordings: Sequence[Recording]) -> list[tuple[Measurements, Labels]]:
    """Some bursts of each reference tag, labelled with its place and with a number for it."""
    chunks = []
    for recording in recordings:
        if reference := recording.reference:
            _, place = np.unique(reference.position, axis=0, return_inverse=True)
            place = place.ravel()
            chance = REFERENCE_BURSTS / np.bincount(place)[place]
            rows = np.flatnonzero(np.random.default_rng(0).random(len(place)) < chance)
            tag = place[rows].astype(np.uint32)
            labels = Labels(np.zeros(len(rows)), tag, reference.position[rows])
            chunks.append((reference.measurements[rows], labels))
    return chunks


def calibrated(
    manifest: Manifest,
    run: Callable[..., Arrays],
    reference: Witnesses,
    others: Sequence[Witnesses],
    earlier: Manifest | None = None,
) -> Manifest:
    """`manifest` with its calibration. `run` is its head, and `earlier` a model of the same site.

    A receiver that heard none of the bursts gets no offset.
    """
    site, groups = manifest.site, [reference, *others]
    at_tags_m = _reference_arrivals(manifest, reference)
    earlier_m = _carried_over(earlier, site, at_tags_m)
    found = fit_offsets(manifest, LinkHead(manifest, run), groups, earlier_m)
    if manifest.found_height_m is None and manifest.height_m is None and _floor_is_unknown(site):
        manifest = _with_usual_height(manifest, run, others, np.nan_to_num(found.offset_m))
        found = fit_offsets(manifest, LinkHead(manifest, run), groups, earlier_m)

    doubt_m = float(np.median(found.doubt_m[~np.isnan(found.offset_m)]))
    if not doubt_m <= MAX_DOUBT_TAPS * tap_m(manifest) + MAX_DOUBT_M:
        raise CirlocError(
            f"these bursts leave the receivers' timing offsets in doubt by {doubt_m:.1f} m; record "
            "tags that move through more of the site, or add reference tags"
        )
    baseline_m = {
        str(tag.id): table
        for tag, arrival_m in zip(site.reference_tags, at_tags_m, strict=True)
        if (table := by_name(site, arrival_m - found.offset_m))
    }
    if earlier is not None and not baseline_m:
        kept, tables = unmoved(earlier.site, site), earlier.calibration.baseline_m.items()
        baseline_m = {tag: {n: v for n, v in table.items() if n in kept} for tag, table in tables}
    offset_s = by_name(site, found.offset_m / LIGHT_M_PER_S)
    return replace(manifest, calibration=Calibration("all tags", offset_s, baseline_m))


def _reference_arrivals(manifest: Manifest, reference: Witnesses) -> Floats:
    """[reference tag, receiver] typical arrivals in metres, up to a constant for each tag."""
    site = manifest.site
    at_tags_m = np.full((len(site.reference_tags), len(site.receivers)), np.nan)
    for row, tag in zip(at_tags_m, site.reference_tags, strict=True):
        assert reference.position is not None
        near = np.linalg.norm(reference.position - tag.position, axis=1) <= MOVED_M
        if near.any():
            row[:] = arrivals_m(manifest, reference.bursts[near]).receiver_effects()
    return at_tags_m


def _carried_over(earlier: Manifest | None, site: Site, at_tags_m: Floats) -> Floats:
    """[receiver] the offsets of `earlier` in metres, with their drift since; NaN for new ones."""
    if earlier is None:
        return np.full(len(site.receivers), np.nan)
    before = earlier.calibration
    kept = np.isin(site.names, [n for n in unmoved(earlier.site, site) if n in before.offset_s])
    offset_m = np.where(kept, before.offsets(site) * LIGHT_M_PER_S, np.nan)
    change_m = at_tags_m - offset_m - before.baselines(site)
    drift_m = receiver_effects(change_m)
    # A cable delays all reference tags alike. A change in the hall does not.
    apart_m = change_m - drift_m
    apart_m = nan_median(np.abs(apart_m - nan_median(apart_m, 1)[:, None]), 0)
    drifted = np.abs(drift_m) > 3 * apart_m + MOVED_M
    if site.radio.clocks == "free":  # offsets then mean something only against the reference tags
        drifted = ~np.isnan(drift_m)
    carried_m: Floats = offset_m + np.where(drifted, drift_m, 0)
    return carried_m


def _floor_is_unknown(site: Site) -> bool:
    """Whether the receivers' heights show that z = 0 is not the floor."""
    assert site.positions is not None
    return site.floor_m is None and not 0 < site.positions[:, 2].min() < 2 * HALL_HEIGHT_M


def _with_usual_height(
    manifest: Manifest, run: Callable[..., Arrays], groups: Sequence[Witnesses], offset_m: Floats
) -> Manifest:
    """With the height, of a few, at which the links fit best."""
    receivers, head = manifest.site.positions, LinkHead(manifest, run)
    assert receivers is not None

    def misfit(height_m: float) -> float:
        total = 0.0
        for bursts in (group.bursts for group in groups if len(group.bursts)):
            fixes = head(bursts, offset_m / LIGHT_M_PER_S, np.full(len(bursts), height_m))
            total += CorrectedLinks.of(fixes, receivers).unlikelihood(fixes.position * 1.0).sum()
        return total

    heights_m = (receivers[:, 2].min() - np.array(DROPS_M)).tolist()
    return replace(manifest, found_height_m=min(heights_m, key=misfit))
