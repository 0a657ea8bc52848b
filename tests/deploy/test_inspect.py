import json

import h5py
import pytest
from click.testing import CliRunner

from cirloc_deploy.cli import main
from cirloc_shared.bundle import Bundle
from tests.support import SCENE


def inspect(*words):
    return CliRunner().invoke(main, ["inspect", *map(str, words)])


def test_a_recording_is_counted(recording):
    facts = json.loads(inspect(recording, "--json").stdout)
    assert (facts["kind"], facts["bursts"], facts["tags"]) == ("recording", SCENE.track.bursts, 2)
    assert facts["segments"] == list(range(SCENE.track.segments))
    with h5py.File(recording) as file:
        shares = file["heard"][...].mean(axis=0)
    assert [row["heard_share"] for row in facts["receivers"]] == pytest.approx(shares)
    assert "heard_share" in inspect(recording).stdout


def test_a_model_and_its_bundle_agree(model, bundle):
    of_model, of_bundle = (json.loads(inspect(path, "--json").stdout) for path in (model, bundle))
    assert (of_model["kind"], of_bundle["kind"]) == ("model", "bundle")
    assert of_model["latents"] == of_bundle["latents"] == 8
    assert of_model["receivers"] == of_bundle["receivers"]
    assert Bundle.read(bundle).encoder_id in inspect(bundle).stdout


def test_anything_else_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("no recording")
    assert "is no model or bundle" in inspect(tmp_path).stderr
    assert "is not a whole HDF5 recording" in inspect(tmp_path / "notes.txt").stderr
