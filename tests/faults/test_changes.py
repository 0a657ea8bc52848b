"""Upgrades and drift, while the site runs."""

import time
from dataclasses import replace

import numpy as np
import pytest

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import write_recording
from cirloc_training.simulator import Simulator
from tests.support import (
    PATIENT,
    SCENE,
    assert_books_balance,
    longest_gap_s,
    metrics,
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
    client = local.start(*PATIENT)
    address, old, new = client.servers[0], Bundle.read(local.bundle), Bundle.read(other_bundle)
    assert "nothing to go back to" in refusal("cirloc", "rollback", address)
    with replaying(local, client, recording, 11, rate_hz=300) as running:
        assert "new encoders" in succeed("cirloc", "upgrade", other_bundle, address)
        assert client.status()[0].encoder_id == new.encoder_id
        assert f"to {old.id}" in succeed("cirloc", "rollback", address)
        assert not running.done()
    outcome, truth = running.result()
    (status,) = assert_books_balance(client)
    assert longest_gap_s(outcome) < 0.2
    assert status.positions == len(set(outcome.burst)) > 0.97 * len(outcome.row)
    assert metrics(outcome, truth).confident_wrong <= 0.001
    assert "retired encoder" not in status.books.dropped

    head_only = Bundle(replace(old.manifest, accuracy_m={}), old.files)
    assert not next(client.upgrade(head_only)).encoders_changed
    assert restart(local).status()[0].bundle_id == head_only.id != old.id


def test_a_bundle_that_fails_its_checks_changes_nothing(local, recording, other_bundle):
    client, new = local.start(*PATIENT), Bundle.read(other_bundle)
    manifest, encoders = new.manifest, new.manifest.encoders
    swapped = encoders | {"1": replace(encoders["1"], file=encoders["2"].file)}
    moved = replace(manifest.test, position=tuple((0, 0, 0) for _ in manifest.test.position))
    for broken, message in [
        (replace(manifest, encoders=swapped), "receiver 1 refuses"),
        (replace(manifest, test=moved), "head fails its test vectors"),
        (replace(manifest, site=replace(manifest.site, name="elsewhere")), "another site"),
    ]:
        with pytest.raises(CirlocError, match=f"nothing changed.*{message}"):
            next(client.upgrade(Bundle(broken, new.files)))
    outcome, _ = replay(local, client, recording)
    assert client.status()[0].bundle_id == Bundle.read(local.bundle).id
    assert outcome.positions.used.mean() > 0.9


def test_drift_is_followed_and_kept_and_a_replaced_receiver_returns(local, recording, tmp_path):
    def drifted(name, delay_s):
        radio = Simulator(SCENE, 0)
        radio.delay_s += delay_s
        write_recording(tmp_path / name, SCENE.site, radio.chunks(), radio.reference())
        return tmp_path / name

    def error_m(path, settling_s, seconds):
        outcome, truth = replay(local, client, path, seconds=seconds, tags=20)
        assert metrics(outcome, truth).confident_wrong <= 0.001
        settled = outcome.arrived_s > outcome.due_s[0] + settling_s
        return np.hypot(*(outcome.positions.position - truth)[settled, :2].T).mean(), outcome

    drift_s = np.random.default_rng(0).permutation(np.linspace(-10e-9, 10e-9, 8))
    client = local.start(*PATIENT)
    undrifted_m, _ = error_m(recording, 0, 1.8)
    for share in (0.1, 0.3):
        replay(local, client, drifted(f"{share}.h5", share * drift_s), seconds=1)
    warm = drifted("warm.h5", drift_s)
    replay(local, client, warm, seconds=1.5)
    assert error_m(warm, 0, 1.8)[0] < 1.2 * undrifted_m

    time.sleep(0.7)
    client = restart(local, *PATIENT)
    found_ns = np.array([receiver.drift_ns for receiver in client.status()[0].receivers])
    assert np.ptp(found_ns - drift_s * 1e9) < 0.7
    wait_until(lambda: all(r.state != "offline" for r in client.status()[0].receivers), 9, "agents")

    after_m, outcome = error_m(drifted("new.h5", drift_s + 100e-9 * (np.arange(8) == 5)), 5, 6.8)
    since_s = outcome.arrived_s - outcome.due_s[0]
    assert not outcome.positions.used[(since_s > 1.5) & (since_s < 2.5), 5].any()
    assert outcome.positions.used[since_s > 5, 5].mean() > 0.9
    assert after_m < 1.2 * undrifted_m
    assert [alarm.kind for alarm in assert_books_balance(client)[0].alarms] == ["recalibrated"]
