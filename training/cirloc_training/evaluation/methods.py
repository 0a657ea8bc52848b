"""The things that can be evaluated: bundles, models and the classical baselines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import MANIFEST, Bundle, Manifest
from cirloc_shared.columns import Fixes
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Measurements, Recording
from cirloc_shared.site import Site
from cirloc_shared.timebase import LIGHT_M_PER_S
from cirloc_training.calibration import calibrate
from cirloc_training.card import CARD, is_model
from cirloc_training.evaluation.classical import inflection_ranges_m, levenberg_marquardt
from cirloc_training.evaluation.filters import kalman_filter, median_filter
from cirloc_training.labelled import known_height_m
from cirloc_training.locate import Chain
from cirloc_training.model import Model
from cirloc_training.ranges import Matrix, Ranges
from cirloc_training.splits import Rows, trained_on

DISCARD_M = 10.0
SIGMA_OF_RESOLUTION = 0.3
"""The EKF's range noise, as a share of the speed of light over the bandwidth."""

Chunks = Iterable[Measurements]
Tags = NDArray[np.uint32]


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    seen_by: Manifest | Site  # for `open_recording`
    height_m: float | None
    trained_on: dict[str, str]
    locate: Callable[[Chunks, Tags, Matrix], Fixes]  # also given each burst's tag and time
    filtered: bool = False  # needs a tag's bursts in a row, not a sample of them
    discard_m: float | None = None  # also report it without the errors above this
    manifest: Manifest | None = None  # for the tracker; None where no server could run the method

    @property
    def site(self) -> Site:
        return self.seen_by if isinstance(self.seen_by, Site) else self.seen_by.site


def load(path: Path) -> Method:
    """A bundle or a model folder."""
    if is_model(path):
        model = Model.read(path)
        return _single(str(path), model.manifest, model)
    if not (path / MANIFEST).is_file():
        raise CirlocError(
            f"{path} is neither a model nor a bundle: it is no folder with {CARD} or {MANIFEST}. "
            "Give models and bundles first, and one recording last"
        )
    chain = Chain(Bundle.read(path))
    return _single(str(path), chain.manifest, chain)


def _single(name: str, manifest: Manifest, locate: Callable[[Measurements, Tags], Fixes]) -> Method:
    def each(chunks: Chunks, tag: Tags, _time_s: Matrix) -> Fixes:
        parts, done = [], 0
        for chunk in chunks:
            parts.append(locate(chunk, tag[done : done + len(chunk)]))
            done += len(chunk)
        return Fixes.concatenate(parts)

    return Method(name, manifest, manifest.height_m, manifest.trained_on, each, manifest=manifest)


def with_median(method: Method, width: int) -> Method:
    def locate(chunks: Chunks, tag: Tags, time_s: Matrix) -> Fixes:
        return median_filter(method.locate(chunks, tag, time_s), tag, time_s, width)

    name = f"{method.name}, median of {width}"
    return replace(method, name=name, locate=locate, filtered=True, manifest=None)


def baseline(name: str, recording: Recording, scored: Rows) -> Method:
    """`lm` or `ekf`, calibrated on the reference tags or else on the bursts that are not scored."""
    site, receivers = recording.site, recording.site.positions
    if receivers is None:
        raise CirlocError(f"--baseline {name} needs receiver positions; {recording.path} has none")
    rest = np.setdiff1d(np.arange(len(recording)), scored, assume_unique=True)
    rest = rest if len(rest) else scored
    calibration = calibrate([recording], [rest])
    used = trained_on(recording, rest) if calibration.source == "survey" else {}
    offset_s, height_m = calibration.offsets(site), known_height_m(recording.truth())
    sigma_m = (
        SIGMA_OF_RESOLUTION * LIGHT_M_PER_S / (site.radio.bandwidth_hz or site.radio.sample_rate_hz)
    )

    def locate(chunks: Chunks, tag: Tags, time_s: Matrix) -> Fixes:
        ranges = Ranges.concatenate([inflection_ranges_m(c, site.radio, offset_s) for c in chunks])
        if name == "ekf":
            return kalman_filter(ranges, tag, time_s, receivers, height_m, sigma_m)
        return levenberg_marquardt(ranges, receivers, height_m)

    if name == "ekf":
        return Method("EKF", site, height_m, used, locate, filtered=True)
    return Method("Levenberg-Marquardt", site, height_m, used, locate, discard_m=DISCARD_M)
