"""Cuts a model into a bundle, and checks the bundle against the model."""

import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.fusion import Fuser
from cirloc_edge.encoder import Encoder
from cirloc_shared.bundle import (
    HEAD,
    MANIFEST,
    SURVEY_CELL_M,
    Bundle,
    EncoderEntry,
    Manifest,
    TestVectors,
    sha256,
)
from cirloc_shared.columns import Bursts, Fixes, Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output
from cirloc_shared.litert import BATCH_SIZES
from cirloc_shared.recording import Measurements, Recording
from cirloc_shared.site import Point
from cirloc_shared.wire import record_bytes
from cirloc_training.card import SAMPLE, read_card
from cirloc_training.centralized.table import DESIGNS
from cirloc_training.evaluation.metrics import errors_m
from cirloc_training.locate import Chain

WORSE_SHARE, WORSE_M, WORSE_LOCATED = 0.2, 0.01, 0.02
"""A bundle is refused if its error is higher by this share and distance, or it locates fewer."""


@dataclass(frozen=True, slots=True)
class Report:
    bursts: int
    error_m: dict[str, float]  # of the "whole", the "split" and any "quantized" model
    encoder_bytes: int  # the largest
    head_bytes: int
    cirs_per_s: float  # preparation and encoder, on one core of this machine
    record_bytes: int
    encoder_id: str


def split_model(
    path: Path | str,
    out: Path | str,
    int8: bool = True,
    force: bool = False,
    encoders_from: Path | None = None,
) -> Report:
    """Write the bundle of the model at `path` to the folder `out`.

    `encoders_from` names a bundle whose encoders are taken over as they are.
    """
    path, out = Path(path), Path(out)
    card = read_card(path)
    if card.manifest.arch in DESIGNS:
        raise CirlocError(
            f"{card.manifest.arch} cannot be cut: its first layer mixes all receivers' raw CIRs, "
            "so no part of it can run at one edge; train with --arch default or paper"
        )
    check_output(out, force, MANIFEST)
    earlier = _earlier(encoders_from, card.manifest, card.latents) if encoders_from else None
    with Recording(path / SAMPLE, card.manifest.site) as recording:
        sample = Measurements.concatenate([chunk for _, chunk in recording.chunks()])
        truth = recording.truth()
    bundles, fixes = _cut(path, sample, int8, earlier)
    for name, bundle in bundles.items():
        fixes[name] = Chain(bundle)(sample)
    error_m = {name: _check(name, each, fixes["whole"], truth) for name, each in fixes.items()}
    name, bundle = bundles.popitem()
    manifest = replace(
        _with_test_vectors(bundle, sample[fixes[name].located]),
        accuracy_m=card.manifest.accuracy_m | error_m,
        survey_radius_m=_survey_radii(fixes[name]),
        tools={tool: version(tool) for tool in ("cirloc", "keras", "tensorflow")},
    )
    with atomic(out, force, MANIFEST) as draft:
        Bundle(manifest, bundle.files).write(draft)
        Chain(Bundle.read(draft))  # runs the test vectors, as every agent and server will
    sizes = [len(bundle.files[entry.file]) for entry in manifest.encoders.values()]
    return Report(
        len(sample),
        error_m,
        max(sizes, default=0),
        len(bundle.files[HEAD]),
        _rate(bundle, sample),
        record_bytes(manifest),
        bundle.encoder_id,
    )


def _earlier(path: Path, manifest: Manifest, latents: int) -> Bundle:
    bundle = Bundle.read(path)
    old = bundle.manifest
    if (old.preparation, old.latents) != (manifest.preparation, latents):
        raise CirlocError(f"the encoders of {path} are of another kind than the model's")
    return bundle


def _cut(
    path: Path, sample: Measurements, int8: bool, earlier: Bundle | None
) -> tuple[dict[str, Bundle], dict[str, Fixes]]:
    """The float bundle and any other, and the whole model's fixes."""
    from cirloc_training.model import Model  # isort: skip
    from cirloc_deploy.splitting.conversion import convert_encoder, convert_head

    model = Model.read(path)
    head, latents = convert_head(model), model.card.latents

    def bundle(int8: bool, kept: Bundle | None = None) -> Bundle:
        files, entries = {HEAD: head}, {}
        for i, name in enumerate(model.manifest.site.names if latents else ()):
            if kept and (old := kept.manifest.encoders.get(name)):
                content, scale, zero_point = kept.file(old.file), old.scale, old.zero_point
            else:
                content, scale, zero_point = convert_encoder(model, i, int8)
            entries[name] = EncoderEntry(f"encoder-{i}.tflite", scale, zero_point)
            files[entries[name].file] = content
        manifest = replace(
            model.manifest,
            head="tflite",
            latents=latents,
            latent_type="int8" if int8 else "float32",
            encoders=entries,
            sha256={name: sha256(content) for name, content in files.items()},
        )
        return Bundle(manifest, files)

    bundles = {"split": bundle(False)}
    if earlier or int8:
        int8 = earlier.manifest.latent_type == "int8" if earlier else int8
        bundles["quantized" if int8 else "split"] = bundle(int8, earlier)
    return bundles, {"whole": model(sample)}


def _check(name: str, fixes: Fixes, whole: Fixes, truth: NDArray[np.float64]) -> float:
    """The mean error of `fixes`, which must not be markedly above that of `whole`."""
    if not whole.located.any():
        raise CirlocError("the model locates no burst of its own survey; train it for longer")
    advice = "try --quantize none" if name == "quantized" else "TFLite computes it differently"
    if fixes.located.mean() < whole.located.mean() * (1 - WORSE_LOCATED):
        raise CirlocError(
            f"the {name} model is markedly worse: it locates {fixes.located.mean():.1%} of the "
            f"bursts, and the whole one {whole.located.mean():.1%}; {advice}"
        )
    error, limit = (float(np.nanmean(errors_m(each, truth))) for each in (fixes, whole))
    if error > limit * (1 + WORSE_SHARE) + WORSE_M:
        raise CirlocError(
            f"the {name} model is markedly worse: its mean error is {error:.3f} m, "
            f"and the whole one's {limit:.3f} m; {advice}"
        )
    return error


def _with_test_vectors(bundle: Bundle, located: Measurements) -> Manifest:
    manifest, chain = bundle.manifest, Chain(bundle)
    bursts = chain.encode(located[:: -(-len(located) // 3)]).dense(len(manifest.site.names))
    cir = located.cir[located.heard][:2]
    entries = {}
    for name in manifest.site.names:
        prepared, latents = Encoder(bundle, name).encode(cir)
        if entry := manifest.encoders.get(name):
            entries[name] = replace(entry, test_latents=_nested(latents))
    _check_batch_sizes(bundle, chain.fuse, cir, bursts)
    columns = (bursts.latents, bursts.t_cir, bursts.heard, chain.fuse(bursts).position)
    test = TestVectors(_nested(cir), _nested(prepared.shift_taps), *map(_nested, columns))
    return replace(manifest, encoders=entries, test=test)


def _check_batch_sizes(bundle: Bundle, fuse: Fuser, cir: Any, bursts: Bursts) -> None:
    """A batch size that is baked into a model shows as results that change with it."""
    encoders = [Encoder(bundle, name) for name in bundle.manifest.site.names]
    results = []
    for size in (1, 13, 2 * BATCH_SIZES[-1]):
        rows = np.zeros(size, np.int64)
        latents = np.array([encoder.encode(cir[rows])[1][-1] for encoder in encoders], float)
        results.append((latents, fuse(bursts[rows]).position[-1]))
    tolerance = 4 if bundle.manifest.latent_type == "int8" else 0.01
    for latents, position in results:
        same = np.allclose(latents, results[0][0], atol=tolerance)
        if not (same and np.allclose(position, results[0][1], atol=0.005)):
            raise CirlocError("the converted model's results depend on the batch size")


def _nested(values: NDArray[Any]) -> Any:
    return tuple(map(_nested, values)) if values.ndim > 1 else tuple(values.tolist())


def _survey_radii(fixes: Fixes) -> tuple[Point, ...]:
    fixes = fixes[fixes.located]
    grid = np.floor(fixes.position[:, :2] / SURVEY_CELL_M)
    cells, member, counts = np.unique(grid, axis=0, return_inverse=True, return_counts=True)
    return tuple(
        (x, y, float(np.median(fixes.radius_m[member.ravel() == i])))
        for i, (x, y) in enumerate(((cells + 0.5) * SURVEY_CELL_M).tolist())
        if counts[i] >= 10
    )


def _rate(bundle: Bundle, sample: Measurements) -> float:
    encode = Encoder(bundle, bundle.manifest.site.names[0])
    cir = sample.cir[sample.heard].take(np.arange(256), axis=0, mode="wrap")
    windows = Windows(np.zeros(256, np.uint32), np.zeros(256, np.int64), cir)
    started = time.thread_time()
    for _ in range(40):
        encode(windows)
    return 40 * len(windows) / (time.thread_time() - started)
