import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from cirloc_central.locating.fusion import Fuser
from cirloc_deploy.split import split_model
from cirloc_edge.encoder import Encoder
from cirloc_shared.bundle import HEAD, MANIFEST, Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_training.card import CARD, SAMPLE, WEIGHTS
from cirloc_training.locate import Chain
from tests.support import refusal, succeed


def test_splitting_reports_its_figures_and_can_keep_encoders(model, bundle, tmp_path):
    said = succeed("split-model", model, "--out", tmp_path / "b", "--encoders-from", bundle)
    for label in ("whole model", "split model", "quantized model", "kB", "CIRs a", "14 bytes"):
        assert label in said
    assert Bundle.read(tmp_path / "b").encoder_id == Bundle.read(bundle).encoder_id


def test_neither_cutting_nor_int8_costs_accuracy(bundle):
    manifest = Bundle.read(bundle).manifest
    assert manifest.accuracy_m["split"] == pytest.approx(manifest.accuracy_m["whole"], rel=1e-3)
    assert manifest.accuracy_m["quantized"] < 1.05 * manifest.accuracy_m["whole"]
    assert set(manifest.link_map) == set(manifest.site.names)


def test_encoders_are_static_int8_and_the_head_is_float(bundle):
    for name, content in Bundle.read(bundle).files.items():
        interpreter = Interpreter(model_content=content)
        kinds = {tensor["dtype"] for tensor in interpreter.get_tensor_details()}
        assert (np.int8 in kinds) == (name != HEAD)
        outputs = {tensor["dtype"] for tensor in interpreter.get_output_details()}
        assert outputs == {np.float32 if name == HEAD else np.int8}


@pytest.mark.parametrize("size", [1, 7, 33, 300])
def test_positions_do_not_depend_on_the_batch(bundle, recording, size):
    chain = Chain(Bundle.read(bundle))
    with Recording(recording) as source:
        bursts = next(source.chunks())[1][:500]
    part, whole = chain(bursts[-size:]), chain(bursts)[-size:]
    assert np.allclose(part.position, whole.position, atol=0.01, equal_nan=True)


def test_test_vectors_allow_for_rounding_but_not_for_another_model(bundle):
    loaded = Bundle.read(bundle)
    manifest, name = loaded.manifest, loaded.manifest.site.names[0]

    def shifted(levels):
        entry = manifest.encoders[name]
        entry = replace(entry, test_latents=np.add(entry.test_latents, levels).tolist())
        return Bundle(replace(manifest, encoders=manifest.encoders | {name: entry}), loaded.files)

    Encoder(shifted(1), name)
    with pytest.raises(CirlocError, match="fails its test vectors"):
        Encoder(shifted(20), name)
    test = replace(manifest.test, position=np.add(manifest.test.position, 0.1).tolist())
    with pytest.raises(CirlocError, match="fails its test vectors"):
        Fuser(Bundle(replace(manifest, test=test), loaded.files))


@pytest.mark.parametrize("name", [MANIFEST, HEAD, "encoder.tflite"])
def test_a_damaged_bundle_is_refused(bundle, tmp_path, name):
    copy = shutil.copytree(bundle, tmp_path / "bundle")
    (copy / name).write_bytes((copy / name).read_bytes() + b" ")
    with pytest.raises(CirlocError, match="damaged"):
        Bundle.read(copy)


def test_a_markedly_worse_bundle_is_refused(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    with np.load(copy / WEIGHTS) as saved:
        arrays = {name: v / 5 if name.startswith("example") else v for name, v in saved.items()}
    np.savez(copy / WEIGHTS, **arrays)  # int8 scales that clip every real window
    with pytest.raises(CirlocError, match="quantized model is markedly worse"):
        split_model(copy, tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", [CARD, WEIGHTS, SAMPLE])
def test_a_truncated_model_is_refused(model, tmp_path, name):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / name).write_bytes((copy / name).read_bytes()[:900])
    with pytest.raises(CirlocError, match=name):
        split_model(copy, tmp_path / "bundle")


def test_what_cannot_be_split_gets_one_message(model, bundle, tmp_path):
    assert "is not a model" in refusal("split-model", bundle, "--out", tmp_path / "b")
    assert "--force" in refusal("split-model", model, "--out", bundle)
    assert "other things" in refusal("split-model", model, "--out", model, "--force")
    card = json.loads((model / CARD).read_text())
    card["manifest"]["arch"] = "smallnet"
    (tmp_path / CARD).write_text(json.dumps(card))
    assert "cannot be cut" in refusal("split-model", tmp_path, "--out", tmp_path / "b")
