"""What a survey of one area, and then of another, does to the errors all over a plant.

    python -m tests.benchmarks.fine_tuning PLANT_FOLDER OUT

OUT is where `tests.benchmarks.plant` has made the rows `first-day`, `part` and `other-part`.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from cirloc_training.evaluation.metrics import errors_m
from cirloc_training.locate import Chain

SEGMENTS = (range(5), range(8, 13), range(5, 8))  # of the first area, the second, and the rest


def main(data, out):
    with Recording(data / "survey.h5") as survey, Recording(data / "walks.h5") as walks:
        _, nearest = KDTree(survey.truth()[:, :2]).query(walks.truth()[:, :2])
        areas = [np.isin(survey.labels.segment[nearest], each) for each in SEGMENTS]
        print("| model | first area | second area | between them |")
        for name in ("first-day", "part", "other-part"):
            error_m = errors_m(Chain(Bundle.read(out / name)).over(walks), walks.truth())
            print(f"| {name} |", *(f"{error_m[area].mean():.3f} |" for area in areas))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
