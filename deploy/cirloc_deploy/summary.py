"""What `cirloc inspect` says of a recording, a model or a bundle."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from cirloc_shared.bundle import MANIFEST, Bundle, Manifest
from cirloc_shared.calibration import nan_median
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site
from cirloc_training.card import CARD, is_model, read_card

LEVEL_BURSTS = 2000
MAX_LISTED = 40

Facts = dict[str, Any]
"""Values that JSON can hold. `receivers` is a list of rows with the same keys."""


def summarize(path: Path) -> Facts:
    if (path / MANIFEST).is_file():
        return _bundle(Bundle.read(path))
    if is_model(path):
        card = read_card(path)
        training = {"steps": card.steps, "planned_steps": card.planned_steps, "seed": card.seed}
        facts = {"kind": "model", "latents": card.latents, "training": training}
        return facts | _manifest(card.manifest)
    if path.is_dir():
        raise CirlocError(f"{path} is no model or bundle: it has neither {CARD} nor {MANIFEST}")
    return _recording(path)


def _site(site: Site) -> Facts:
    return {
        "site": site.name,
        "radio": {key: value for key, value in asdict(site.radio).items() if value},
        "reference_tags": len(site.reference_tags),
        "receivers": [{"name": each.name, "position": each.position} for each in site.receivers],
    }


def _manifest(manifest: Manifest) -> Facts:
    facts, calibration = _site(manifest.site), manifest.calibration
    for row, offset_s in zip(facts["receivers"], calibration.offsets(manifest.site), strict=True):
        row["offset_ns"] = offset_s * 1e9
    return {
        "arch": manifest.arch,
        "area": manifest.area,
        "assumed_height_m": manifest.height_m,
        "calibration": calibration.source,
        "trained_on_recordings": len(manifest.trained_on),
        "accuracy_m": manifest.accuracy_m,
        "tools": manifest.tools,
    } | facts


def _bundle(bundle: Bundle) -> Facts:
    manifest = bundle.manifest
    return {
        "kind": "bundle",
        "id": bundle.id,
        "encoder_id": bundle.encoder_id,
        "latents": manifest.latents,
        "latent_type": manifest.latent_type,
        "model_bytes": sum(map(len, bundle.files.values())),
        "missing_files": [name for name in manifest.files() if name not in bundle.files],
    } | _manifest(manifest)


def _recording(path: Path) -> Facts:
    from cirloc_shared.recording import Recording  # an edge install has no h5py
    from cirloc_training.clipping import clipped_counts

    with Recording(path) as recording:
        labels, facts, count = recording.labels, _site(recording.site), len(recording)
        heard, sparse, peaks = np.zeros(len(recording.site.names)), 0, []
        clipped = np.zeros_like(heard)
        for rows, chunk in recording.chunks():
            heard += np.bincount(chunk.receiver, minlength=len(heard))
            clipped += clipped_counts(chunk, recording.site)
            sparse += int(np.sum(chunk.link_count < 3))
            some = chunk[rows % (count // LEVEL_BURSTS + 1) == 0]
            peak = np.hypot(*some.windows.T, dtype=np.float64).max(axis=0)
            peaks.append(np.where(some.heard, some.dense(peak), np.nan))
        reference = recording.reference
    levels = nan_median(np.concatenate(peaks), 0)
    for row, total, level, cut in zip(facts["receivers"], heard, levels, clipped, strict=True):
        row |= {
            "heard_share": total / count,
            "peak_db": 20 * np.log10(level) if level > 0 else None,
            "clipped_share": cut / max(total, 1),
        }
    position, segment = labels.position, labels.segment
    return {
        "kind": "recording",
        "bursts": count,
        "heard_by_under_3": sparse,
        "seconds": float(np.ptp(labels.time_s)),
        "tags": len(np.unique(labels.tag)),
        "area": None if position is None else [position.min(0).tolist(), position.max(0).tolist()],
        "segments": [] if segment is None else np.unique(segment).tolist(),
        "reference_bursts": len(reference.position) if reference else 0,
    } | facts


def as_text(facts: Facts) -> str:
    """A line for each fact, then a table of the receivers."""
    lines = [f"{key:<22} {_text(value)}" for key, value in facts.items() if key != "receivers"]
    keys = ["receiver", *list(facts["receivers"][0])[1:]]
    rows = [keys, *([_text(value) for value in row.values()] for row in facts["receivers"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", *table])


def _text(value: Any) -> str:
    if value is None or (isinstance(value, dict | list | tuple) and not value):
        return "-"
    if isinstance(value, dict):
        return ", ".join(f"{_text(key)} {_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        more = f", and {len(value) - MAX_LISTED:,} more" if len(value) > MAX_LISTED else ""
        return f"[{', '.join(map(_text, value[:MAX_LISTED]))}{more}]"
    if isinstance(value, float):
        return f"{round(value, 3):.12g}"
    return str(value) if str(value).isprintable() else repr(value)
