"""Which bursts of a recording are held out, which validate, and which a model has seen."""

import base64
import hashlib
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import h5py
import numpy as np
from numpy.typing import NDArray

from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording

Rows = NDArray[np.int64]
"""Row numbers of a recording, ascending."""

SCHEMES = ("long-slices", "short-slices", "random")
TEST_SHARE = 0.2
VALIDATION_SHARE = 0.08
SHORT_SLICE_M, VALIDATION_SLICE_M, LONG_SLICE_M = 1.0, 2.0, 10.0
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True, slots=True)
class Split:
    train: Rows
    validation: Rows  # for scaling the error radius
    test: Rows  # what `--holdout` names


def split(
    recording: Recording,
    holdout: str | None = None,
    validation_share: float = VALIDATION_SHARE,
    validation_m: float = VALIDATION_SLICE_M,
) -> Split:
    """Hold out what `holdout` names, and cut stretches of track from the rest to validate on."""
    test = held_out(recording, holdout) if holdout is not None else np.empty(0, np.int64)
    rest = np.setdiff1d(np.arange(len(recording)), test, assume_unique=True)
    if not len(rest):
        raise CirlocError(f"--holdout {holdout} leaves nothing of {recording.path} to train on")
    validation = slices(recording, rest, validation_m, validation_share)
    return Split(np.setdiff1d(rest, validation, assume_unique=True), validation, test)


def held_out(recording: Recording, holdout: str | None) -> Rows:
    """The rows that `--holdout` names: segments such as `2,6,10-12`, or one of SCHEMES.

    All rows for None. A scheme gives the same rows of a recording every time.
    """
    rows, segment = np.arange(len(recording)), recording.labels.segment
    if holdout is None:
        return rows
    present = np.unique(segment) if segment is not None else rows[:0]
    match holdout.strip().lower().replace("_", "-").removesuffix("s"):
        case "random":
            return rows[np.random.default_rng(0).random(len(rows)) < TEST_SHARE]
        case "short-slice":
            return slices(recording, rows, SHORT_SLICE_M, TEST_SHARE)
        case "long-slice" if segment is not None and len(present) >= 3:
            return rows[np.isin(segment, present[min(2, len(present) - 2) :: 4])]
        case "long-slice":
            return slices(recording, rows, LONG_SLICE_M, TEST_SHARE)
    spans = _parse(holdout)
    if segment is None:
        raise CirlocError(
            f"{recording.path} has no segments to hold out; use --holdout {' or '.join(SCHEMES)}"
        )
    for end in np.ravel(spans):
        if end not in present:
            known = ", ".join(map(str, present[:40])) + ", ..." * (len(present) > 40)
            raise CirlocError(f"--holdout: {recording.path} has no segment {end}, only {known}")
    return rows[np.logical_or.reduce([(segment >= low) & (segment <= high) for low, high in spans])]


def _parse(holdout: str) -> list[tuple[int, int]]:
    words = re.findall(r"[^\s,;]+", re.sub(r"\s*-\s*", "-", holdout)) or [holdout]
    spans = []
    for word in words:
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise CirlocError(
                f"--holdout: cannot read {word!r}; give segments such as 2,6,10-12, "
                f"or one of {', '.join(SCHEMES)}"
            )
        spans.append((int(found[1]), int(found[2] or found[1])))
    return spans


def slices(recording: Recording, rows: Rows, length_m: float, share: float) -> Rows:
    """About `share` of `rows`, in stretches of track `length_m` long that are spread evenly.

    A track too short for that, or a survey of a few fixed places, is cut by time instead.
    """
    if share <= 0 or len(rows) < 2:
        return rows[:0]
    labels = recording.labels
    rows = rows[np.lexsort((labels.time_s[rows], labels.tag[rows]))]
    position = recording.truth()[rows]
    steps = np.linalg.norm(np.diff(position, axis=0, prepend=position[:1]), axis=1)
    piece = np.cumsum(np.minimum(steps / length_m, 1)).astype(np.int64)
    enough = min(len(rows), max(2, round(3 / share)))
    if piece[-1] < enough:
        piece = np.arange(len(rows)) * enough // len(rows)
    # Steps of the golden ratio never fall in time with a track's lines or laps.
    rank = np.argsort((np.arange(1, piece[-1] + 2) * _GOLDEN) % 1)
    return np.sort(rows[np.isin(piece, rank[: max(1, round(share * len(rank)))])])


def fingerprint(recording: Recording) -> str:
    """Names a recording by its content, whatever its path and the site it is seen through."""
    digest = hashlib.sha256(recording.labels.time_s.tobytes())
    with h5py.File(recording.path, "r") as file:
        for name in ("window_start", "cir"):
            digest.update(file[name][:16].tobytes())
    return digest.hexdigest()[:16]


def trained_on(recording: Recording, rows: Rows) -> dict[str, str]:
    """The entry of `Manifest.trained_on` which says that a model has seen these rows."""
    mask = np.zeros(len(recording), bool)
    mask[rows] = True
    packed = zlib.compress(np.packbits(mask).tobytes(), 9)
    return {fingerprint(recording): base64.b64encode(packed).decode()}


def seen(recording: Recording, entries: Mapping[str, str]) -> NDArray[np.bool_]:
    """[burst], true where `Manifest.trained_on` says that the model has seen the burst."""
    entry = entries.get(fingerprint(recording))
    if entry is None:
        return np.zeros(len(recording), bool)
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(entry), len(recording) // 8 + 1)
    except (ValueError, zlib.error) as error:
        raise CirlocError(f"the model is damaged: trained_on cannot be read ({error})") from error
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=len(recording)).astype(bool)
