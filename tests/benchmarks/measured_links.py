"""What the shipped model does to the range errors of a labelled recording with no cable delays.

    python -m tests.benchmarks.measured_links apartment.h5

A delay that all links share changes no position, so each burst's mean error is taken off.
"""

import sys

import numpy as np

from cirloc_shared.recording import Measurements, Recording
from cirloc_training.links.first_day import shipped_bundle
from cirloc_training.links.fits import CorrectedLinks
from cirloc_training.links.offsets import arrivals_m
from cirloc_training.locate import Chain


def range_errors_m(path):
    with Recording(path) as recording:
        site, truth = recording.site, recording.truth()
        measured = Measurements.concatenate([chunk for _, chunk in recording.chunks()])
    chain = Chain(shipped_bundle(site, measured))
    bursts = chain.encode(measured)
    fixes = chain.fuse(bursts)
    links = CorrectedLinks.of(fixes[fixes.located], site.positions)
    raw_m = arrivals_m(chain.manifest, bursts[fixes.located]).dense()
    distance_m = np.linalg.norm(truth[fixes.located, None] - links.anchors, axis=2)
    ranges_m = {
        "first path": np.take_along_axis(raw_m, links.receiver.astype(int), 1),
        "encoder and head": links.range_m,
    }
    errors_m = {}
    for name, range_m in ranges_m.items():
        error_m = np.where(links.heard > 0, range_m - distance_m, np.nan)
        errors_m[name] = np.abs(error_m - np.nanmean(error_m, 1, keepdims=True))[links.heard > 0]
    return errors_m


if __name__ == "__main__":
    for name, error_m in range_errors_m(sys.argv[1]).items():
        figures = (error_m.mean(), np.median(error_m), np.quantile(error_m, 0.95))
        print(f"{name:<18}{len(error_m)} links: mean %.3f, median %.3f, 95%% %.3f m" % figures)
