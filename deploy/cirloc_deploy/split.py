"""Cuts a model into a bundle, and checks the bundle against the model."""

import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_edge.encoder import Encoder
from cirloc_shared.bundle import (
    HEAD,
    MANIFEST,
    SURVEY_CELL_M,
    Bundle,
    EncoderEntry,
    Manifest,
    sha256,
)
from cirloc_shared.columns import Fixes, Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output
from cirloc_shared.litert import BATCH_SIZES, output_scale
from cirloc_shared.recording import Measurements, Recording
from cirloc_shared.site import Point
from cirloc_shared.wire import record_bytes
from cirloc_training.card import SAMPLE, read_card
from cirloc_training.centralized.table import DESIGNS
from cirloc_training.evaluation.metrics import errors_m
from cirloc_training.locate import Chain
from cirloc_training.model import Model
from cirloc_training.self_checks import with_test_vectors

WORSE_SHARE, WORSE_M, WORSE_LOCATED = 0.2, 0.01, 0.02
"""A bundle is refused if its error is higher by this share and distance, or it locates fewer."""
UNNOTICED_RADII = 0.15
"""Without a survey, the whole model's positions stand in for the truth, and this is allowed."""


@dataclass(frozen=True, slots=True)
class Report:
    bursts: int
    surveyed: bool  # else the errors are distances from the whole model's positions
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
    surveyed = "validation" in card.manifest.accuracy_m
    _check_batch_sizes(bundle, sample[np.argsort(fixes[name].radius_m)[:1]])
    manifest = replace(
        with_test_vectors(bundle, sample).manifest,
        accuracy_m=card.manifest.accuracy_m | (error_m if surveyed else {}),
        survey_radius_m=() if card.is_by_link else _survey_radii(fixes[name]),
        tools={tool: version(tool) for tool in ("cirloc", "keras", "tensorflow")},
    )
    with atomic(out, force, MANIFEST) as draft:
        Bundle(manifest, bundle.files).write(draft)
        Chain(Bundle.read(draft))  # runs the test vectors, as every agent and server will
    sizes = [len(bundle.files[entry.file]) for entry in manifest.encoders.values()]
    return Report(
        len(sample),
        surveyed,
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
    model = Model.read(path)  # first, since it loads TensorFlow quietly
    from cirloc_deploy.splitting.conversion import convert_encoder, convert_head

    kind, fuse, shapes = model.head_part()
    head, latents = convert_head(fuse, shapes), model.card.latents

    def bundle(int8: bool, kept: Bundle | None = None) -> Bundle:
        files, entries = {HEAD: head}, {}
        earlier_entries = kept.manifest.encoders if kept else {}
        for part in model.encoder_parts() if latents else ():
            olds = [earlier_entries[name] for name in part.receivers if name in earlier_entries]
            if kept and olds:
                files[part.file] = kept.file(olds[0].file)
            else:
                files[part.file] = convert_encoder(part.encode, part.examples, int8)
            scale = output_scale(files[part.file])
            for name, radio in part.receivers.items():
                radio = earlier_entries[name].radio if name in earlier_entries else radio
                entries[name] = EncoderEntry(part.file, *scale, radio=radio)
        manifest = replace(
            model.manifest,
            head=kind,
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
        raise CirlocError("the model locates none of its own bursts; train it for longer")
    advice = "try --quantize none" if name == "quantized" else "TFLite computes it differently"
    if fixes.located.mean() < whole.located.mean() * (1 - WORSE_LOCATED):
        raise CirlocError(
            f"the {name} model is markedly worse: it locates {fixes.located.mean():.1%} of the "
            f"bursts, and the whole one {whole.located.mean():.1%}; {advice}"
        )
    error, limit = (float(np.nanmean(errors_m(each, truth))) for each in (fixes, whole))
    unnoticed_m = UNNOTICED_RADII * float(np.nanmean(whole.radius_m))
    if error > max(limit * (1 + WORSE_SHARE) + WORSE_M, unnoticed_m):
        raise CirlocError(
            f"the {name} model is markedly worse: its mean error is {error:.3f} m, "
            f"and the whole one's {limit:.3f} m; {advice}"
        )
    return error


def _check_batch_sizes(bundle: Bundle, burst: Measurements) -> None:
    """A batch size that is baked into a model shows as results that change with it."""
    chain = Chain(bundle)
    encoders, fuse = chain.encoders, chain.fuse
    cir, bursts = burst.windows, chain.encode(burst)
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
    cir = sample.windows.take(np.arange(256), axis=0, mode="wrap")
    windows = Windows(np.zeros(256, np.uint32), np.zeros(256, np.int64), cir)
    started = time.thread_time()
    for _ in range(40):
        encode(windows)
    return 40 * len(windows) / (time.thread_time() - started)
