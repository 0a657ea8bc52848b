"""`cirloc evaluate`"""

import json
from pathlib import Path

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option, json_option
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output


@click.command(cls=Command)
@click.argument("models", metavar="[MODEL_OR_BUNDLE]...", type=EXISTING, nargs=-1)
@click.argument("recording", type=EXISTING)
@click.option(
    "--holdout",
    metavar="2,6",
    help="Score only these segments, or long-slices, short-slices or random, as in training.",
)
@click.option(
    "--baseline",
    "baselines",
    type=click.Choice(["lm", "ekf"], case_sensitive=False),
    multiple=True,
    help="Add inflection-point ToAs with Levenberg-Marquardt, or with a Kalman filter.",
)
@click.option(
    "--lost", type=click.IntRange(0), default=0, help="Take this many receivers from each burst."
)
@click.option(
    "--median",
    type=click.IntRange(3, 1001),
    help="Add each model with a median filter over this odd number of bursts.",
)
@click.option(
    "--sample",
    type=click.IntRange(1),
    help="Score only this many bursts, at random, and no tracks.",
)
@click.option(
    "--skip-s",
    type=click.FloatRange(0),
    default=0.0,
    help="Track through so many seconds at the start, but do not score them.",
)
@click.option("--report", type=NEW, help="Also write an HTML page with charts and error maps.")
@json_option
@force_option
def command(
    models: tuple[Path, ...],
    recording: Path,
    holdout: str | None,
    baselines: tuple[str, ...],
    lost: int,
    median: int | None,
    sample: int | None,
    skip_s: float,
    report: Path | None,
    as_json: bool,
    force: bool,
) -> None:
    """Compare the positions of models and bundles with the true ones in RECORDING.

    MAE is the mean horizontal error, CEP the median and CE95 the 95th percentile. Each model and
    bundle has a row for single bursts, and one for the tracks that a server would give.
    """
    from cirloc_training.evaluation.evaluate import evaluate

    if median is not None and median % 2 == 0:
        raise CirlocError(f"--median must be odd, such as {median + 1}")
    if report:
        from cirloc_training.evaluation.report import report as page

        if report.exists() and report.samefile(recording):
            raise CirlocError(f"--report {report} is the recording itself; choose another name")
        check_output(report, force)
    evaluation = evaluate(
        models, recording, holdout, baselines, lost, median, bool(report), sample, skip_s
    )
    if report:
        with atomic(report, force) as draft:
            draft.write_text(page(evaluation), encoding="utf-8")
    if as_json:
        for note in evaluation.notes():
            click.echo(note, err=True)
    click.echo(json.dumps(evaluation.as_json()) if as_json else evaluation.text())
