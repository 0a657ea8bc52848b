"""Scores methods side by side on the same bursts of a recording."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.tracking import Tracker
from cirloc_shared.columns import REFUSALS, Fixes
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Measurements, Recording
from cirloc_training.evaluation import methods
from cirloc_training.evaluation.methods import Method
from cirloc_training.evaluation.metrics import errors_m, score
from cirloc_training.evaluation.results import Evaluation, Result
from cirloc_training.free_clocks import open_recording
from cirloc_training.locate import track
from cirloc_training.splits import Rows, held_out, seen

CURVE_BURSTS, CURVE_POINTS = 1000, 8
"""Error against receivers lost is taken on this many bursts, at this many numbers lost."""


def evaluate(
    models: Sequence[Path],
    source: Path,
    holdout: str | None = None,
    baselines: Sequence[str] = (),
    lost: int = 0,
    median: int | None = None,
    curves: bool = False,
    sample: int | None = None,
    skip_s: float = 0.0,
) -> Evaluation:
    """Score models or bundles, and `baselines` ("lm", "ekf"), on the bursts that `holdout` names.

    `lost` receivers are taken from each burst at random. `median` adds each model with a median
    filter that wide, and `curves` the mean error against the number of receivers lost.
    `sample` scores only that many of the bursts, and no tracks. The first `skip_s` seconds of the
    bursts are tracked, but not scored.
    """
    if not models and not baselines:
        raise CirlocError("nothing to evaluate: give a model or a bundle before the recording")
    if sample and (median or "ekf" in baselines):
        raise CirlocError("--median and --baseline ekf need every burst, so leave out --sample")
    with (open_recording if baselines else Recording)(source) as recording:
        site, held = recording.site, held_out(recording, holdout)
        truth = recording.truth()
        if not len(held):
            raise CirlocError(f"--holdout {holdout} leaves no burst of {source} to score")
        rows, scored = held, _after(recording.labels.time_s[held], skip_s)
        if sample:
            rows = _sampled(held[scored], sample)
            scored = np.ones(len(rows), bool)
        chosen = []
        for method in map(methods.load, models):
            chosen += [method, methods.with_median(method, median)] if median else [method]
        chosen += [methods.baseline(name, recording, held) for name in baselines]
    results: list[Result] = []
    for method in chosen:
        if lost > (count := len(method.site.receivers)) - 3:
            raise CirlocError(f"--lost {lost} leaves fewer than 3 of the {count} receivers")
        with open_recording(source, method.seen_by) as recording:
            results += _results(method, recording, rows, scored, lost, curves, tracks=not sample)
    return Evaluation(source, site, truth[rows[scored]], holdout, lost, skip_s, tuple(results))


def _after(time_s: NDArray[np.float64], skip_s: float) -> NDArray[np.bool_]:
    """Which of the [burst] times are `skip_s` or more after the first."""
    since_s: NDArray[np.float64] = time_s - time_s.min()
    if not skip_s <= since_s.max():
        raise CirlocError(
            f"--skip-s {skip_s:g} leaves no burst to score: they span {since_s.max():g} s"
        )
    return since_s >= skip_s


def _sampled(rows: Rows, count: int) -> Rows:
    return np.sort(np.random.default_rng(0).permutation(rows)[:count])


def _results(
    method: Method,
    recording: Recording,
    rows: Rows,
    scored: NDArray[np.bool_],
    lost: int,
    curves: bool,
    tracks: bool,
) -> Iterator[Result]:
    """Run `method` over all `rows`, and score it on `rows[scored]`."""
    tag, time_s = recording.labels.tag[rows], recording.labels.time_s[rows]
    chunks = (chunk for _, chunk in recording.chunks(rows))
    all_fixes = method.locate(_losing(chunks, lost), tag, time_s)
    fixes, truth = all_fixes[scored], recording.truth()[rows[scored]]
    trained = seen(recording, method.trained_on)[rows[scored]]

    def result(name: str, fixes: Fixes, reasons: Sequence[str]) -> Result:
        counts = zip(reasons, np.bincount(fixes.refusal).tolist(), strict=False)
        mixed = trained.any() and not trained.all()
        return Result(
            name,
            score(fixes, truth),
            errors_m(fixes, truth),
            {reason: count for reason, count in counts if reason and count},
            int(trained.sum()),
            method.height_m,
            score(fixes[~trained], truth[~trained]) if mixed else None,
        )

    whole = result(method.name, fixes, REFUSALS)
    if curves and not method.filtered:
        whole = replace(whole, mae_by_lost_m=_curve(method, recording, rows[scored]))
    if tracks and method.manifest:
        found = track(Tracker(method.manifest), tag, time_s, all_fixes)[scored]
        no_bound = np.full(len(found), np.nan, np.float32)  # a track states none for z
        tracked = replace(
            fixes, position=found.position, radius_m=found.radius_m, z_radius_m=no_bound
        )
        whole = replace(whole, tracked=result(f"{method.name}, tracked", tracked, REFUSALS))
    yield whole
    if method.discard_m is not None:
        over = f"error over {method.discard_m:g} m"
        fixes.refusal[whole.errors_m > method.discard_m] = len(REFUSALS)
        yield result(f"{method.name}, errors to {method.discard_m:g} m", fixes, (*REFUSALS, over))


def _losing(chunks: methods.Chunks, lost: int) -> Iterator[Measurements]:
    """The chunks with `lost` receivers, drawn for each burst, not heard. The draw is seeded."""
    random = np.random.default_rng(0)
    for chunk in chunks:
        if lost:
            kept = random.random((len(chunk), chunk.receivers)).argsort(axis=1) >= lost
            chunk = chunk.only(kept[chunk.burst, chunk.receiver])
        yield chunk


def _curve(method: Method, recording: Recording, rows: Rows) -> dict[int, float]:
    rows = _sampled(rows, CURVE_BURSTS)
    labels, most = recording.labels, len(method.site.receivers) - 4
    sample = [Measurements.concatenate([chunk for _, chunk in recording.chunks(rows)])]
    curve = {}
    for lost in range(0, max(most, 0) + 1, max(1, -(-most // CURVE_POINTS))):
        fixes = method.locate(_losing(sample, lost), labels.tag[rows], labels.time_s[rows])
        if (mae_m := score(fixes, recording.truth()[rows]).mae_m) is not None:
            curve[lost] = mae_m
    return curve
