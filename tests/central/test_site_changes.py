"""Edited site files, new models and restarts, without processes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cirloc_central.changes.newcomers import calibrated
from cirloc_central.changes.succession import edited, successor
from cirloc_central.changes.summary import describe
from cirloc_central.locating.pipeline import Pipeline
from cirloc_central.serving.state import State
from cirloc_shared.areas import Zone
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Bursts
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.site import Tag
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.links.first_day import first_day
from cirloc_training.locate import Chain
from cirloc_training.simulator import Scene, Track, simulate

SCENE = Scene(receiver_count=8, track=Track("roam", bursts=600, tags=30, rate_hz=0.2))
SITE = SCENE.site
DOCK = Zone("dock", ((0.0, 0.0), (5.0, 0.0), (5.0, 5.0)))
RELEASED = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    simulate(SCENE, path := tmp_path_factory.mktemp("changes") / "traffic.h5", labelled=False)
    return path


@pytest.fixture(scope="module")
def first(traffic):
    first_day(traffic, traffic.with_name("bundle"))
    return Bundle.read(traffic.with_name("bundle"))


def site_file(bundle, **changes):
    """What `Bundle.read` makes of a site file."""
    none = Bundle.read(RELEASED / "site.toml").manifest
    return Bundle(replace(none, site=replace(bundle.manifest.site, **changes)), {})


def applied(bundle, **changes):
    return edited(bundle, site_file(bundle, **changes).manifest)


def retrained(bundle, **changes):
    site = replace(bundle.manifest.site, **changes)
    return Bundle(replace(bundle.manifest, site=site, accuracy_m={"new": 1.0}), bundle.files)


def moved(receivers):
    return tuple(replace(r, position=(r.position[0] + 1, *r.position[1:])) for r in receivers)


def test_names_and_zones_leave_the_model_as_it_is(first):
    assert applied(first, receivers=SITE.receivers[::-1]) is first
    new = applied(first, tags=(Tag(1, "Zoë"), *SITE.tags[2:]), zones=(DOCK,), ceiling_m=7.0)
    Pipeline(new)
    assert (new.encoder_id, new.model_id) == (first.encoder_id, first.id)
    assert new.manifest.calibration == first.manifest.calibration
    assert describe(first.manifest, new.manifest, []) == [
        'tag 1: name "tag-1" -> "Zoë"',
        "tag 2: removed",
        'zone "dock": added',
        "ceiling_m 8.0 -> 7.0",
    ]


@pytest.mark.parametrize("seed", range(8))
def test_any_change_of_receivers_passes_the_bundles_own_checks(first, seed):
    random, bundle = np.random.default_rng(seed), first
    for step in range(2):
        order = random.permutation(SITE.receivers[3:]).tolist()
        stay, move = random.integers(0, 3, 2)
        added = replace(order[-1], name=f"new-{step}")
        receivers = (*SITE.receivers[:3], *order[:stay], *moved(order[stay : stay + move]), added)
        bundle = applied(bundle, receivers=receivers)
        Chain(bundle)  # runs the encoders' and the head's test vectors
        left_out = np.array(bundle.manifest.site.names)[Pipeline(bundle).drift.left_out]
        assert {each.name for each in receivers if each not in SITE.receivers} <= set(left_out)
        assert not set(SITE.names[:3]) & set(left_out)


def test_changes_that_a_model_cannot_take_are_refused(first):
    with pytest.raises(CirlocError, match=r"positions would stop.* 2 would"):
        applied(first, receivers=(*SITE.receivers[:2], *moved(SITE.receivers[2:])))
    with pytest.raises(CirlocError, match="another radio: taps is 64"):
        applied(first, radio=replace(SITE.radio, taps=64))
    old = Bundle.read(RELEASED / "bundle")
    with pytest.raises(CirlocError, match="fixed receivers, so 'a' cannot"):
        applied(old, receivers=old.manifest.site.receivers[1:])
    # The agents must learn of a new reference tag, since every shard needs it.
    fewer = applied(old, reference_tags=old.manifest.site.reference_tags[1:])
    assert fewer.encoder_id != old.encoder_id
    Chain(fewer)


def test_newcomers_are_calibrated_from_the_bursts_that_they_hear(first, traffic):
    without = applied(first, receivers=SITE.receivers[:6], reference_tags=SITE.reference_tags[:2])
    bundle = applied(without, receivers=SITE.receivers, reference_tags=SITE.reference_tags)
    chain, pipeline, no_drift_m = Chain(bundle), Pipeline(bundle), np.zeros(8)
    with Recording(traffic) as recording:
        tags, reference = recording.labels.tag, recording.reference
        parts = [chain.encode(chunk, tags[rows]) for rows, chunk in recording.chunks()]
    for tag in SITE.reference_tags:
        own = reference.measurements[(reference.position == tag.position).all(axis=1)][:30]
        parts.append(chain.encode(own, np.full(len(own), tag.id, np.uint32)))
    bursts = Bursts.concatenate(parts)
    for start in range(0, len(bursts), 30):
        located = pipeline.locate(bursts[start : start + 30], 1.0).bursts
        assert located.receiver.max(initial=0) < 6
    sample = pipeline.newcomers.take()
    assert calibrated(bundle, sample[sample.tag == 1][:3], no_drift_m, 100) is bundle

    far_off = replace(SITE.receivers[7], position=(20.0, 12.0, 6.0))
    mistyped = applied(bundle, receivers=(*SITE.receivers[:7], far_off))
    assert calibrated(mistyped, sample, no_drift_m, 1).manifest.calibration.pending_receivers == (
        "7",
    )

    Pipeline(done := calibrated(bundle, sample, no_drift_m, 1))
    found, wanted = done.manifest.calibration, first.manifest.calibration
    assert (found.pending_receivers, found.pending_tags) == ((), ())
    apart_m = (found.offsets(SITE) - wanted.offsets(SITE)) * LIGHT_M_PER_S
    assert np.abs(apart_m).max() < 0.3
    apart_m = found.baselines(SITE) - wanted.baselines(SITE) + apart_m
    assert np.ptp(apart_m, axis=1).max() < 0.3


def test_a_new_model_keeps_what_was_applied_since_its_recording(first):
    edits = {"tags": (Tag(1, "Ann"),), "zones": (DOCK,), "receivers": SITE.receivers[1:]}
    running = applied(first, **edits)
    new, kept = successor(running, retrained(first))
    assert (new.manifest.site, new.model_id) == (running.manifest.site, retrained(first).id)
    assert set(kept) == set(edits)
    assert successor(new, first)[0].manifest.site == running.manifest.site
    # Names that the server has never had come from a later site file.
    later = successor(running, retrained(first, tags=(Tag(1, "Bea"),)))[0].manifest.site
    assert (later.tag_names, later.zones) == ({1: "Bea"}, (DOCK,))
    assert successor(first, retrained(first))[0].id == retrained(first).id


def restart(folder, given):
    state = State(folder, given)
    return state, state.resume(), " ".join(alarm.message for alarm in state.alarms())


@pytest.mark.parametrize("deployed", [False, True], ids=["site file", "deployed bundle"])
def test_an_edit_on_the_command_line_keeps_the_upgrade(first, tmp_path, deployed):
    def given(**changes):
        return (applied if deployed else site_file)(first, **changes)

    state, started, _ = restart(tmp_path, given(tags=()))
    state.save_change(started, upgrade := retrained(first), rollback=False)
    state.save_drift(upgrade, [0.5] * 8)
    for name in ("Ann", "Ann", "Bea", "Ann"):
        state, bundle, alarms = restart(tmp_path, given(tags=(Tag(1, name),)))
        assert (bundle.model_id, bundle.manifest.site.tag_names) == (upgrade.id, {1: name})
        assert (state.drift_m(bundle), alarms) == ([0.5] * 8, "")
    state, bundle, alarms = restart(tmp_path, given(receivers=SITE.receivers[1:], zones=(DOCK,)))
    assert (bundle.model_id, state.drift_m(bundle), alarms) == (upgrade.id, [0.5] * 7, "")
    assert restart(tmp_path, upgrade)[1].manifest.site.zones == (DOCK,)
    for path in tmp_path.glob("*/*"):
        assert not path.stat().st_mode & 0o007


def test_a_restart_that_leaves_an_upgrade_behind_raises_an_alarm(first, tmp_path):
    state, started, _ = restart(tmp_path, site_file(first))
    state.save_change(started, first, rollback=False)
    elsewhere = site_file(first, receivers=moved(SITE.receivers))
    assert restart(tmp_path, elsewhere)[1] is elsewhere
    assert "for another site" in restart(tmp_path, elsewhere)[2]
    for _ in range(2):
        state, bundle, alarms = restart(tmp_path, retrained(first))
        assert (bundle.id, state.before_upgrade().id) == (retrained(first).id, first.id)
        assert "another model" in alarms
    state.confirm(bundle)
    assert restart(tmp_path, retrained(first))[2] == ""


def test_an_edit_that_the_model_cannot_take_is_not_applied_at_a_restart(tmp_path):
    old = Bundle.read(RELEASED / "bundle")
    state, started, _ = restart(tmp_path, site_file(old))
    state.save_change(started, old, rollback=False)
    _, bundle, alarms = restart(tmp_path, site_file(old, receivers=old.manifest.site.receivers[1:]))
    assert bundle.id == old.id
    assert "fixed receivers" in alarms
    assert restart(tmp_path, site_file(old))[2] == ""
