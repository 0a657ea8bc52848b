"""Upgrades and drift, while the site runs."""

from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.changes.fitting import fitted
from cirloc_central.client import Client
from cirloc_central.locating.pipeline import Pipeline
from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import write_recording
from cirloc_training.simulator import Simulator
from tests.support import (
    SCENE,
    assert_all_located,
    assert_books_balance,
    metrics,
    offline,
    refusal,
    replay,
    replaying,
    succeed,
)

pytestmark = pytest.mark.faults


def restart(local, *options):
    old = local.servers[-1]
    old.popen.kill()
    old.wait()
    return Client(local.start_server("--listen", old.address, *options).address)


def test_an_upgrade_and_going_back_leave_no_gap(local, recording, other_bundle):
    client = local.start()
    address, old, new = client.servers[0], Bundle.read(local.bundle), Bundle.read(other_bundle)
    assert "nothing to go back to" in refusal("cirloc", "rollback", address)
    with replaying(local, client, recording, rate_hz=300) as running:
        assert "new encoders" in succeed("cirloc", "upgrade", other_bundle, address)
        assert client.status()[0].encoder_id == new.encoder_id
        assert f"to {old.id}" in succeed("cirloc", "rollback", address)
    assert f"already runs {old.id}" in succeed("cirloc", "rollback", address)
    outcome, truth = running.result()
    (status,) = assert_books_balance(client)
    located = offline(local.bundle, recording, outcome).located
    assert status.positions == len(outcome.burst) > 0.995 * located.sum()
    assert metrics(outcome, truth).confident_wrong <= 0.001
    assert "retired encoder" not in status.books.dropped

    assert next(restart(local).rollback()).new_bundle_id == old.id
    head_only = Bundle(replace(old.manifest, accuracy_m={}), old.files)
    client.upgrade(head_only)  # it is done without asking for the result
    assert client.status()[0].encoder_id == old.encoder_id
    assert restart(local).status()[0].bundle_id == head_only.id != old.id


def test_a_trained_head_takes_more_and_fewer_receivers(bundle):
    trained, (first, *others) = Bundle.read(bundle), SCENE.site.receivers
    for receivers in (others, [first, *others, replace(first, name="new")]):
        Pipeline(fitted(trained, replace(SCENE.site, receivers=tuple(receivers)), {}))


def test_a_bundle_that_fails_its_checks_changes_nothing(local, recording, other_bundle):
    client, new = local.start(), Bundle.read(other_bundle)
    manifest, encoders = new.manifest, new.manifest.encoders
    mistuned = encoders | {"1": replace(encoders["1"], radio=(1.0,) * 8)}
    moved = replace(manifest.test, position=tuple((0, 0, 0) for _ in manifest.test.position))
    for broken, message in [
        (replace(manifest, encoders=mistuned), "receiver 1 refuses"),
        (replace(manifest, test=moved), "head fails its test vectors"),
        (replace(manifest, site=replace(manifest.site, name="elsewhere")), "another site"),
    ]:
        with pytest.raises(CirlocError, match=f"nothing changed.*{message}"):
            client.upgrade(Bundle(broken, new.files))
    outcome, _ = replay(local, client, recording)
    assert client.status()[0].bundle_id == Bundle.read(local.bundle).id
    assert_all_located(local.bundle, recording, outcome)


@pytest.mark.parametrize("damaged", ["state.json", "manifest.json"])
def test_a_damaged_state_gives_an_alarm_until_the_next_upgrade(local, tmp_path, damaged):
    old = Bundle.read(local.bundle)
    new = Bundle(replace(old.manifest, accuracy_m={}), old.files)
    Client(local.start_server().address).upgrade(new)
    next((tmp_path / "state").rglob(damaged)).write_bytes(b"")
    for _ in range(2):
        (status,) = (client := restart(local)).status()
        assert (status.bundle_id, [alarm.kind for alarm in status.alarms]) == (old.id, ["state"])
    client.upgrade(new)
    (status,) = restart(local).status()
    assert (status.bundle_id, status.alarms) == (new.id, ())


def test_drift_is_followed_and_kept_and_a_replaced_receiver_returns(local, recording, tmp_path):
    def drifted(name, delay_s):
        radio = Simulator(SCENE, 0)
        radio.delay_s += delay_s
        write_recording(tmp_path / name, SCENE.site, radio.chunks(), radio.reference())
        return tmp_path / name

    def error_m(path):
        """Of the positions that all receivers are in."""
        outcome, truth = replay(local, client, path, rate_hz=250, tags=20)
        whole = outcome.positions.used.all(axis=1)
        return np.median(np.hypot(*(outcome.positions.position - truth)[whole, :2].T))

    def follows(delay_s):
        found_ns = np.array([receiver.drift_ns for receiver in client.status()[0].receivers])
        return np.ptp(found_ns - delay_s * 1e9) < 1

    def state():
        return client.status()[0].receivers[5].state

    drift_s = np.random.default_rng(0).permutation(np.linspace(-10e-9, 10e-9, 8))
    client = local.start()
    undrifted_m = error_m(recording)
    with replaying(local, client, warm := drifted("warm.h5", drift_s), rate_hz=100):
        wait_until(lambda: follows(drift_s), 30, "the drift to be found")
    assert error_m(warm) < 1.3 * undrifted_m

    client = restart(local)
    assert follows(drift_s)
    wait_until(lambda: all(r.state != "offline" for r in client.status()[0].receivers), 9, "agents")

    replaced = drifted("new.h5", drift_s := drift_s + 100e-9 * (np.arange(8) == 5))
    with replaying(local, client, replaced, rate_hz=100) as running:
        wait_until(lambda: state() == "left out", 30, "the receiver to be left out")
        wait_until(lambda: state() == "ok" and follows(drift_s), 30, "the receiver to return")
    assert np.sum(~running.result()[0].positions.used[:, 5]) > 100
    assert error_m(replaced) < 1.3 * undrifted_m
    assert "recalibrated" in {alarm.kind for alarm in assert_books_balance(client)[0].alarms}
