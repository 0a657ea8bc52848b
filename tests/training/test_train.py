import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

from cirloc_deploy.split import split_model
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.site import Radio, Receiver
from cirloc_training import fit
from cirloc_training.augmentation import Augmenter
from cirloc_training.card import CARD, WEIGHTS, read_card
from cirloc_training.evaluation.metrics import score
from cirloc_training.locate import Chain
from cirloc_training.model import Model
from cirloc_training.settings import Settings
from cirloc_training.simulator import Scene, Track, simulate
from cirloc_training.splits import held_out, seen
from cirloc_training.train import train
from tests.support import DATA, HOLDOUT, SCENE, refusal

TRACK = Track(bursts=900, area=((17, 9), (21, 13)), segments=9, tags=1)
OPEN = Scene(receiver_count=5, obstacles=(), track=TRACK)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "small.h5"
    simulate(OPEN, path, 0)
    return path


def deployed(model, recording, holdout="2,6", **options):
    """Split a model: its bundle, and how well that locates the held-out bursts."""
    path = model.with_name(f"{model.name}.bundle")
    split_model(model, path, **options)
    bundle = Bundle.read(path)
    with Recording(recording, bundle.manifest.site) as source:
        rows = held_out(source, holdout)
        return bundle, score(Chain(bundle).over(source, rows), source.truth()[rows])


def test_an_interrupted_run_resumes_and_held_out_labels_play_no_part(small, tmp_path, monkeypatch):
    settings = Settings("paper", holdout="2,6", steps=12)
    straight = train([small], tmp_path / "straight", settings)
    spoiled = shutil.copy(small, tmp_path / "spoiled.h5")
    with h5py.File(spoiled, "r+") as file:
        file["position"][:] += 50 * np.isin(file["segment"], (2, 6))[:, None]
    batches, augment = [], Augmenter.__call__

    def counted(*args):
        batches.append(None)
        if len(batches) == 6:
            raise KeyboardInterrupt
        return augment(*args)

    monkeypatch.setattr(Augmenter, "__call__", counted)
    monkeypatch.setattr(fit, "CHECKPOINT_S", -1)
    monkeypatch.setattr(fit, "CHECKPOINT_SHARE", 1e9)
    with pytest.raises(KeyboardInterrupt):
        train([spoiled], tmp_path / "resumed", settings)
    assert not (tmp_path / "resumed").exists()
    resumed = train([spoiled], tmp_path / "resumed", settings)
    assert len(batches) == 13
    for a, b in zip(straight.network.get_weights(), resumed.network.get_weights(), strict=True):
        assert np.array_equal(a, b)
    assert {path.name for path in tmp_path.iterdir()} == {"straight", "resumed", "spoiled.h5"}


def test_the_papers_network_deploys_from_several_recordings(small, tmp_path):
    simulate(OPEN, tmp_path / "more.h5", 1)
    settings = Settings("paper", holdout="2,6", steps=400)
    train([small, tmp_path / "more.h5"], tmp_path / "model", settings)
    bundle, metrics = deployed(tmp_path / "model", small, int8=False)
    assert bundle.manifest.latent_type == "float32"
    assert len(bundle.manifest.trained_on) == 2
    assert metrics.located > 0.9
    assert metrics.mae_m < 0.9  # the middle of the area is 1.5 m off


@pytest.mark.parametrize("latents", [3, 32])
def test_a_users_encoder_deploys(small, tmp_path, latents):
    import keras

    def encoder(shape):
        layers = [keras.layers.Conv1D(8, 6, 3, activation="relu"), keras.layers.Flatten()]
        return keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(latents)])

    train([small], tmp_path / "model", Settings(holdout="2,6", steps=150), encoder)
    bundle, metrics = deployed(tmp_path / "model", small)
    assert bundle.manifest.latents == latents
    assert metrics.located > 0.9
    assert metrics.mae_m < 0.6


def test_an_encoder_with_code_in_it_is_refused_before_training(small, tmp_path):
    import keras

    def encoder(shape):
        return keras.Sequential([keras.Input(shape), keras.layers.Lambda(lambda x: x[:, 0])])

    with pytest.raises(CirlocError, match="no Lambda"):
        train([small], tmp_path / "model", None, encoder)


def test_an_operation_that_tflite_lacks_is_named_and_leaves_no_bundle(small, tmp_path):
    import keras

    def encoder(shape):
        features = keras.Input(shape)
        return keras.Model(features, keras.ops.arcsinh(features[:, 5]))

    train([small], tmp_path / "model", Settings("paper", steps=1), encoder)
    with pytest.raises(CirlocError, match=r"encoder cannot be converted: TFLite lacks .*Asinh"):
        split_model(tmp_path / "model", tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_timing_alone_finds_z_on_another_radio(tmp_path):
    heights = [1.0, 7.5, 1.0, 7.5, 4.0, 7.5]
    places = [(12, 4), (26, 4), (26, 18), (12, 18), (19, 3), (19, 19)]
    receivers = tuple(Receiver(f"r{i}", (*xy, heights[i])) for i, xy in enumerate(places))
    radio = Radio(1e9, 64e9, 366, carrier_hz=4e9, bandwidth_hz=500e6)
    track = replace(TRACK, height_m=2.0, height_swing_m=1.0)
    simulate(replace(OPEN, radio=radio, receivers=receivers, track=track), tmp_path / "uwb.h5", 0)
    train([tmp_path / "uwb.h5"], tmp_path / "model", Settings(latents=0, holdout="2,6", steps=150))
    bundle, metrics = deployed(tmp_path / "model", tmp_path / "uwb.h5")
    assert (bundle.manifest.height_m, bundle.manifest.encoders) == (None, {})
    assert metrics.located > 0.9
    assert max(metrics.mae_m, metrics.z_mae_m) < 0.25


def test_a_new_head_for_a_moved_receiver_keeps_the_encoder_id(model, bundle, tmp_path):
    first, *others = SCENE.site.receivers
    moved = replace(first, position=(first.position[0] + 3, *first.position[1:]))
    track = replace(SCENE.track, bursts=1000)
    simulate(replace(SCENE, receivers=(moved, *others), track=track), tmp_path / "new.h5", 1)
    settings = Settings(holdout=HOLDOUT, steps=150, start_from=model, head_only=True)
    train([tmp_path / "new.h5"], tmp_path / "tuned", settings)
    tuned, metrics = deployed(tmp_path / "tuned", tmp_path / "new.h5")
    before = Bundle.read(bundle)
    assert tuned.encoder_id == before.encoder_id
    assert tuned.id != before.id
    assert metrics.mae_m < 0.4


def test_receivers_are_added_and_retired_by_name(model, recording, tmp_path):
    receivers = (Receiver("new", (20.0, 2.0, 6.0)), *SCENE.site.receivers[:0:-1])
    track = replace(SCENE.track, bursts=1000)
    simulate(replace(SCENE, receivers=receivers, track=track), tmp_path / "new.h5", 1)
    settings = Settings(holdout=HOLDOUT, steps=30, start_from=model)
    tuned = train([tmp_path / "new.h5"], tmp_path / "tuned", settings)
    with Recording(tmp_path / "new.h5") as source, Recording(recording) as old:
        rows = held_out(source, HOLDOUT)
        assert score(tuned.over(source, rows), source.truth()[rows]).mae_m < 0.5
        assert seen(old, tuned.manifest.trained_on).any()
    assert tuned.manifest.site.names == tuple(receiver.name for receiver in receivers)


@pytest.mark.skipif(not DATA.exists(), reason="needs the reference data")
def test_measured_cirs_are_located_by_three_or_four_receivers(tmp_path):
    path = DATA / "warsaw" / "apartment.h5"
    model = train([path], tmp_path / "model", Settings(holdout="3", steps=800))
    with Recording(path) as source:
        rows = held_out(source, "3")
        metrics = score(model.over(source, rows), source.truth()[rows])
    assert metrics.located >= 0.99
    assert metrics.mae_m < 0.3


def _set(name, value):
    def change(file):
        file[name][...] = value

    return change


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda file: file.pop("position"), ["--arch", "paper"], "is unlabelled"),
        (_set("position", np.nan), [], "position: NaN"),
        (_set("position", 5e6), [], "in a frame near the site"),
        (_set("cir", 0), [], "too few bursts"),
        (None, ["--holdout", "77"], "has no segment 77"),
        (None, ["--arch", "resnet"], "must be one of default, paper"),
        (None, ["--latents", "-1"], "latents: must be from 0"),
        (None, ["--minutes", "nan"], "minutes: must be above 0"),
        (None, ["--head-only"], "needs --from"),
        (None, ["--from", "."], "is not a model"),
        (None, ["copy.h5"], "given twice"),
    ],
)
def test_bad_input_gets_one_message(small, tmp_path, change, options, message):
    with h5py.File(shutil.copy(small, tmp_path / "copy.h5"), "r+") as file:
        if change:
            change(file)
    said = refusal("cirloc", "train", "copy.h5", "--out", "model", *options, cwd=tmp_path)
    assert message in said
    assert len(said.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["copy.h5"]


def test_recordings_of_different_radios_or_sites_do_not_mix(small, recording, model, tmp_path):
    simulate(replace(OPEN, radio=replace(OPEN.radio, taps=48)), tmp_path / "other.h5", 0)
    with pytest.raises(CirlocError, match="another radio"):
        train([small, tmp_path / "other.h5"], tmp_path / "model")
    with pytest.raises(CirlocError, match="another site"):
        train([small, recording], tmp_path / "model")
    with pytest.raises(CirlocError, match="another radio"):
        train([tmp_path / "other.h5"], tmp_path / "model", Settings(start_from=model))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_model_folder_runs_no_code(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    np.savez(copy / WEIGHTS, np.array([Trap(tmp_path / "sprung")]))
    with pytest.raises(CirlocError, match="damaged"):
        Model.read(copy)
    shutil.copy(model / WEIGHTS, copy)
    call = {"module": "os", "class_name": "function", "config": "mkdir"}
    activation = {"module": "keras.layers", "class_name": "Activation"}
    card = json.loads((copy / CARD).read_text())
    card["encoder"] = json.dumps(activation | {"config": {"activation": call}})
    (copy / CARD).write_text(json.dumps(card))
    assert read_card(copy).encoder
    with pytest.raises(CirlocError, match="cannot be rebuilt"):
        Model.read(copy)
    assert not (tmp_path / "sprung").exists()
