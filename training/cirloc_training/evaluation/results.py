"""What an evaluation found, as a table, notes and JSON."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.site import Site
from cirloc_training.evaluation.metrics import Metrics

FORMAT = 1
COLUMNS = (  # of the table: the heading, the field of `Metrics`, and its format
    ("MAE m", "mae_m", ".3f"),
    ("CEP m", "cep_m", ".3f"),
    ("CE95 m", "ce95_m", ".3f"),
    ("located", "located", ".2%"),
    ("radius m", "radius_m", ".3f"),
    ("in radius", "radius_coverage", ".1%"),
    ("wrong", "confident_wrong", ".2%"),
    ("z MAE m", "z_mae_m", ".3f"),
    ("z in radius", "z_radius_coverage", ".1%"),
)


@dataclass(frozen=True, slots=True)
class Result:
    """One method on the scored bursts."""

    name: str
    metrics: Metrics
    errors_m: NDArray[np.float64]  # [burst]; NaN where refused
    refused: dict[str, int]  # by reason
    trained_on_bursts: int
    assumed_z_m: float | None
    unseen: Metrics | None = None  # of the other bursts, where it trained on some
    mae_by_lost_m: dict[int, float] = field(default_factory=dict)  # by receivers lost
    tracked: "Result | None" = None  # of the server's tracks at the same bursts

    def as_json(self) -> dict[str, Any]:
        return {
            **self._figures(),
            "refused": self.refused,
            "trained_on_bursts": self.trained_on_bursts,
            "assumed_z_m": self.assumed_z_m,
            "mae_by_lost_m": self.mae_by_lost_m,
            "tracked": self.tracked._figures() if self.tracked else None,
        }

    def _figures(self) -> dict[str, Any]:
        unseen = asdict(self.unseen) if self.unseen else None
        return {"name": self.name, **asdict(self.metrics), "unseen": unseen}


@dataclass(frozen=True, slots=True)
class Evaluation:
    recording: Path
    site: Site
    truth: NDArray[np.float64]  # [burst, 3], of the scored bursts
    holdout: str | None
    lost: int
    skip_s: float
    results: tuple[Result, ...]

    @property
    def results_and_tracks(self) -> list[Result]:
        """Each method, followed by its tracks if it has any."""
        return [each for result in self.results for each in (result, result.tracked) if each]

    def as_json(self) -> dict[str, Any]:
        """The first method's figures stand at the top level too."""
        methods = [result.as_json() for result in self.results]
        about = {"recording": str(self.recording), "holdout": self.holdout, "lost": self.lost}
        return {"format": FORMAT, **about, "skip_s": self.skip_s, **methods[0], "methods": methods}

    def summary(self) -> str:
        held = "" if self.holdout is None else f", holdout {self.holdout}"
        lost = f", {self.lost} of {len(self.site.receivers)} receivers lost" if self.lost else ""
        skipped = f", after the first {self.skip_s:g} s" if self.skip_s else ""
        return f"{len(self.truth):,} bursts of {self.recording.name}{held}{skipped}{lost}."

    def table(self) -> list[list[str]]:
        """A header, and a row for each method and for its tracks."""
        rows = [["method", *(heading for heading, _, _ in COLUMNS)]]
        for result in self.results_and_tracks:
            name = result.name + " *" * bool(result.trained_on_bursts)
            rows.append([name, *_cells(result.metrics)])
            if result.unseen:
                rows.append([f"{result.name}, unseen bursts only", *_cells(result.unseen)])
        return rows

    def notes(self) -> list[str]:
        notes = [
            f"* {result.name} trained on {result.trained_on_bursts:,} of these "
            f"{len(self.truth):,} bursts, which flatters it."
            for result in self.results
            if result.trained_on_bursts
        ]
        for result in self.results:
            if result.refused:
                counts = ", ".join(f"{n:,} ({reason})" for reason, n in result.refused.items())
                notes.append(f"{result.name} refused {counts}.")
        assumed = {f"{r.assumed_z_m:.2f} m" for r in self.results if r.assumed_z_m is not None}
        return notes + [f"z is assumed to be {' or '.join(sorted(assumed))}."] * bool(assumed)

    def text(self) -> str:
        rows = self.table()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return "\n".join([self.summary(), "", *lines, "", *self.notes()]).rstrip()


def _cells(metrics: Metrics) -> list[str]:
    figures = [(getattr(metrics, name), style) for _, name, style in COLUMNS]
    return ["-" if value is None else format(value, style) for value, style in figures]
