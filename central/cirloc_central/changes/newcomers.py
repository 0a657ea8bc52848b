"""Calibrates receivers and reference tags that a site file has added or moved, from live bursts.

The other receivers place each burst, and a newcomer's timing offset is what makes its links agree.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.link_head import LinkHead, slot_count
from cirloc_shared.bundle import HEAD, Bundle, Manifest
from cirloc_shared.calibration import Calibration, by_name, nan_median, receiver_effects
from cirloc_shared.columns import Bursts, LinkFits
from cirloc_shared.litert import Runner
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase

Floats = NDArray[np.float64]

MOST_BURSTS, MOST_AT_ONCE = 2000, 100
CELL_M = 2.0
"""A link errs alike while its tag stays in such a square, so that counts as one place."""
ENOUGH_PLACES = 30
LEAST_PLACES, PATIENCE_S = 4, 30.0
"""After so long, a newcomer makes do with fewer places."""
STEPS = 10
MOST_MISFIT = 3.0
"""A newcomer whose links fit so many times worse than the others' is not where it should be."""
LEAST_REFERENCE_BURSTS = 10


class Newcomers:
    """Keeps a sample of the bursts that newcomers have a part in."""

    def __init__(self, manifest: Manifest) -> None:
        calibration = manifest.calibration
        self.receivers = np.isin(manifest.site.names, calibration.pending_receivers)  # [receiver]
        self.waiting = bool(calibration.pending_receivers or calibration.pending_tags)
        self._tags, self._parts, self._count = calibration.pending_tags, list[Bursts](), 0
        self._random = np.random.default_rng(0)

    def observe(self, bursts: Bursts) -> None:
        if self._count < MOST_BURSTS:
            theirs = (self.receivers[bursts.receiver] & bursts.heard).any(axis=1)
            rows = np.flatnonzero((theirs | np.isin(bursts.tag, self._tags)) & (bursts.links() > 2))
            if len(rows):
                self._parts.append(bursts[self._random.permutation(rows)[:MOST_AT_ONCE]])
                self._count += len(self._parts[-1])

    def take(self) -> Bursts | None:
        """The sample. If it is full, half of it then makes room for later bursts."""
        if not self._parts:
            return None
        sample = Bursts.concatenate(self._parts)
        full = len(sample) >= MOST_BURSTS
        self._parts = [sample[self._random.random(len(sample)) < 0.5] if full else sample]
        self._count = len(self._parts[0])
        return sample


def calibrated(bundle: Bundle, sample: Bursts, drift_m: Floats, heard_s: float) -> Bundle:
    """`bundle` with all that `sample` suffices for. It was gathered over `heard_s` seconds."""
    manifest, site, old = bundle.manifest, bundle.manifest.site, bundle.manifest.calibration
    pending = np.isin(site.names, old.pending_receivers)
    offset_m = old.offsets(site) * LIGHT_M_PER_S + drift_m * ~pending
    found = np.zeros_like(pending)
    if pending.any():
        offset_m, places = _offsets(bundle, sample, offset_m, pending)
        found = pending & (places >= (LEAST_PLACES if heard_s > PATIENCE_S else ENOUGH_PLACES))
    sample = sample.without((pending & ~found)[sample.receiver])
    baseline_m, pending_tags = dict(old.baseline_m), list(old.pending_tags)
    for tag, known_m in zip(site.reference_tags, old.baselines(site), strict=True):
        own, is_new = sample[sample.tag == tag.id], tag.id in pending_tags
        if len(own) >= LEAST_REFERENCE_BURSTS and (is_new or found.any()):
            arrival_m = receiver_effects(_arrivals_m(manifest, own, offset_m))
            if is_new:
                pending_tags.remove(tag.id)
            else:  # on the level of the tag's other paths
                level_m = nan_median((arrival_m - known_m)[None], 1)
                arrival_m = np.where(found, arrival_m - level_m, known_m)
            baseline_m[str(tag.id)] = by_name(site, arrival_m)
    calibration = Calibration(
        old.source,
        old.offset_s | by_name(site, np.where(found, offset_m / LIGHT_M_PER_S, np.nan)),
        {tag: table for tag, table in baseline_m.items() if table},
        tuple(name for name in old.pending_receivers if not found[site.index(name)]),
        tuple(pending_tags),
    )
    return bundle.amended(replace(manifest, calibration=calibration))


def _offsets(
    bundle: Bundle, sample: Bursts, offset_m: Floats, pending: NDArray[np.bool_]
) -> tuple[Floats, Floats]:
    """[receiver] offsets with the newcomers' filled in, and from how many places each is."""
    manifest, count = bundle.manifest, len(pending)
    head = LinkHead(manifest, Runner(bundle.file(HEAD), HEAD, slot_count(manifest)))
    others = sample.without(pending[sample.receiver])
    enough = (others.links() >= manifest.min_receivers) & (others.links() < sample.links())
    if not enough.any():
        return offset_m, np.zeros(count)
    fixes = head(others[enough], offset_m / LIGHT_M_PER_S)
    sample, position = sample[enough][fixes.located], fixes.position[fixes.located]

    if not len(sample):
        return offset_m, np.zeros(count)

    # A first guess, from straight lines: cables differ by far more than the head could bridge.
    assert manifest.site.positions is not None
    distance_m = np.linalg.norm(position[:, None] - manifest.site.positions, axis=2)
    late_m = _arrivals_m(manifest, sample, offset_m) - distance_m
    late_m -= nan_median(np.where(pending, np.nan, late_m), 1)[:, None]
    offset_m = offset_m + np.nan_to_num(nan_median(late_m, 0)) * pending

    cells = np.column_stack([sample.tag, np.floor(position[:, :2] / CELL_M)])
    _, place, visits = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    share = 1 / visits[place.reshape(-1, 1)]
    for _ in range(STEPS):
        links = head(sample, offset_m / LIGHT_M_PER_S).links
        receiver, weight = links.receiver.ravel(), np.nan_to_num(links.weight * share).ravel()
        pull = np.bincount(receiver, weight * np.nan_to_num(links.residual_m).ravel(), count)
        offset_m = offset_m + pending * pull / (np.bincount(receiver, weight, count) + 1e-9)
    places = (share * np.isfinite(late_m)).sum(axis=0)
    return offset_m, places * _fit_well(links, pending)


def _fit_well(links: LinkFits, pending: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """[receiver], by the median residual in units of its expected size."""
    misfit = np.full((len(links), len(pending)), np.nan)
    burst, slot = np.nonzero(links.weight > 0)
    misfit[burst, links.receiver[burst, slot]] = np.abs(links.residual_m / links.late_m)[
        burst, slot
    ]
    typical = nan_median(misfit[:, ~pending].reshape(-1, 1), 0)
    return np.asarray(nan_median(misfit, 0) <= MOST_MISFIT * typical)


def _arrivals_m(manifest: Manifest, bursts: Bursts, offset_m: Floats) -> Floats:
    """[burst, receiver] calibrated, from each burst's median; NaN where not heard."""
    dense, base = bursts.dense(len(offset_m)), TimeBase.of(manifest.site.radio)
    arrival_m = base.relative_m(dense.t_cir, dense.heard, offset_m / LIGHT_M_PER_S)
    return np.where(dense.heard, arrival_m, np.nan).astype(np.float64)
