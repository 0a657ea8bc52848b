"""What an evaluation found, as a table, notes and JSON."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.site import Site
from cirloc_training.evaluation.metrics import Metrics

FORMAT = 1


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

    def as_json(self) -> dict[str, Any]:
        facts = asdict(self)
        del facts["errors_m"]
        return {"name": facts.pop("name"), **facts.pop("metrics"), **facts}


@dataclass(frozen=True, slots=True)
class Evaluation:
    recording: Path
    site: Site
    truth: NDArray[np.float64]  # [burst, 3], of the scored bursts
    holdout: str | None
    lost: int
    results: tuple[Result, ...]

    def as_json(self) -> dict[str, Any]:
        """The first method's figures stand at the top level too."""
        methods = [result.as_json() for result in self.results]
        about = {"recording": str(self.recording), "holdout": self.holdout, "lost": self.lost}
        return {"format": FORMAT, **about, **methods[0], "methods": methods}

    def summary(self) -> str:
        held = "" if self.holdout is None else f", holdout {self.holdout}"
        lost = f", {self.lost} of {len(self.site.receivers)} receivers lost" if self.lost else ""
        return f"{len(self.truth):,} bursts of {self.recording.name}{held}{lost}."

    def table(self) -> list[list[str]]:
        """A header and a row for each method."""
        rows = [["method", "MAE m", "CEP m", "CE95 m", "located", "radius m", "in radius", "wrong"]]
        for result in self.results:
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


def _cells(m: Metrics) -> list[str]:
    figures = [(m.mae_m, ".3f"), (m.cep_m, ".3f"), (m.ce95_m, ".3f"), (m.located, ".2%")]
    figures += [(m.radius_m, ".3f"), (m.radius_coverage, ".1%"), (m.confident_wrong, ".2%")]
    return ["-" if value is None else format(value, style) for value, style in figures]
