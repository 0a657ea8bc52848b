"""Fits a model to an edited site."""

import math
from dataclasses import replace

import numpy as np

from cirloc_central.locating.fusion import Fuser
from cirloc_shared.bundle import Bundle, Manifest, TestVectors
from cirloc_shared.calibration import Calibration
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import MOVED_M
from cirloc_shared.site import Point, Site, listed
from cirloc_shared.site_changes import carried_over, unmoved

LEAST_UNMOVED = 3
LEAST_TEST_LINKS = 6
"""A test burst that is left with fewer links could tip over with another processor's rounding."""
_NEW_MODEL = "give a bundle that was made for this site file"


def fitted(bundle: Bundle, site: Site, plans: dict[str, str]) -> Bundle:
    """`bundle` at `site`. A change that its model cannot take is refused with the reason."""
    before = bundle.manifest
    if conflicts := before.site.radio.conflicts(site.radio):
        raise CirlocError(f"the site file is for another radio: {'; '.join(conflicts)}")
    plans = {floor.plan: plans[floor.plan] for floor in site.floors if floor.plan in plans}
    if before.head == "none":
        return bundle.amended(replace(before, site=site, plans=plans))
    site = _in_model_order(site, before.site)
    kept = unmoved(before.site, site)
    _check_receivers(before, site, kept)
    calibration = _calibration(before, site, kept)
    manifest = replace(carried_over(bundle, site), plans=plans, calibration=calibration)
    if {tag.id for tag in site.reference_tags} != {tag.id for tag in before.site.reference_tags}:
        manifest = replace(manifest, format=max(2, before.format))  # see `Bundle.encoder_id`
    if _places(site) != _places(before.site):
        manifest = replace(manifest, test=_test_bursts(before, site))
        if manifest.test.heard:
            found = Fuser(Bundle(manifest, bundle.files)).test_positions(manifest.test).tolist()
            test = replace(manifest.test, position=tuple(map(tuple, found)))
            manifest = replace(manifest, test=test)
    return bundle.amended(manifest)


def _places(site: Site) -> dict[str, Point | None]:
    return {receiver.name: receiver.position for receiver in site.receivers}


def _in_model_order(site: Site, own: Site) -> Site:
    """Another order would be another encoder id. Coordinates that either lacks stay as they are."""
    places = _places(own)
    order = {name: index for index, name in enumerate(places)}
    receivers = sorted(site.receivers, key=lambda each: order.get(each.name, len(order)))
    if site.positions is None or own.positions is None:
        receivers = [replace(each, position=places.get(each.name)) for each in receivers]
    return replace(site, radio=own.radio, receivers=tuple(receivers))


def _check_receivers(before: Manifest, site: Site, kept: list[str]) -> None:
    if before.head != "links" and (odd := {*before.site.names, *site.names} - set(kept)):
        raise CirlocError(
            f"this model was made for fixed receivers, so {listed([repr(n) for n in sorted(odd)])} "
            f"cannot be added, moved or retired; {_NEW_MODEL}"
        )
    calibrated = set(kept) - set(before.calibration.pending_receivers)
    if len(calibrated) < LEAST_UNMOVED:
        raise CirlocError(
            f"positions would stop: they need {LEAST_UNMOVED} receivers that keep their name, "
            f"place and timing offset, and {len(calibrated)} would; change fewer, or {_NEW_MODEL}"
        )
    beacons = {tag.id for tag in before.site.reference_tags}
    if site.radio.clocks == "free" and beacons.isdisjoint(tag.id for tag in site.reference_tags):
        raise CirlocError(
            "positions could stop: free clocks need beacons; keep one of the reference tags "
            "until the new ones are heard"
        )


def _calibration(before: Manifest, site: Site, kept: list[str]) -> Calibration:
    """What was measured holds for unmoved receivers, and for any tag at a reference tag's place."""
    old, stay = before.calibration, set(kept)
    earlier_tags, baseline_m, pending_tags = before.site.reference_tags, {}, []
    for tag in site.reference_tags:
        near = [t for t in earlier_tags if math.dist(t.position, tag.position) <= MOVED_M]
        earlier = min(near, key=lambda each: each.id != tag.id, default=None)
        if earlier is None or earlier.id in old.pending_tags:
            pending_tags.append(tag.id)
        elif table := old.baseline_m.get(str(earlier.id)):
            baseline_m[str(tag.id)] = {name: m for name, m in table.items() if name in stay}
    return Calibration(
        old.source,
        {name: offset_s for name, offset_s in old.offset_s.items() if name in stay},
        baseline_m,
        tuple(name for name in site.names if name not in stay or name in old.pending_receivers),
        tuple(pending_tags),
    )


def _test_bursts(before: Manifest, site: Site) -> TestVectors:
    """The test's bursts, with a column for each receiver of `site`, and no positions yet."""
    test = before.test
    if not test.heard:
        return test
    columns = {name: before.site.index(name) for name in unmoved(before.site, site)}
    column = np.array([columns.get(name, -1) for name in site.names])
    heard = np.array(test.heard)[:, column] & (column >= 0)
    rows = np.flatnonzero(heard.sum(axis=1) >= np.sum(test.heard, axis=1).clip(0, LEAST_TEST_LINKS))
    return replace(
        test,
        latents=tuple(tuple(test.latents[row][i] for i in column) for row in rows),
        t_cir=tuple(tuple(test.t_cir[row][i] for i in column) for row in rows),
        heard=tuple(map(tuple, heard[rows].tolist())),
        position=(),
    )
