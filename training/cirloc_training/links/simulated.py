"""Examples from simulated plants."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cirloc_shared.bundle import Manifest
from cirloc_shared.calibration import Calibration
from cirloc_training.links.batches import Examples
from cirloc_training.links.observations import PreparedWindows, observe
from cirloc_training.links.radio import describe_radio
from cirloc_training.simulator import Scene, Simulator


def simulated_examples(scenes: Iterable[Scene], slots: int) -> tuple[Examples, PreparedWindows]:
    """The bursts of each scene, with its true timing offsets, and all their windows."""
    examples, windows, count = [], [], 0
    for seed, scene in enumerate(scenes):
        simulator = Simulator(scene, seed)
        site, chunks = simulator.site, list(simulator.chunks())
        cir = np.concatenate([each.windows for each, _ in chunks])
        preparation, radio = describe_radio(site.radio, cir)
        seen = observe(site.radio, preparation, chunks)
        offset_s = dict(zip(site.names, simulator.delay_s.tolist(), strict=True))
        manifest = Manifest(site, "default", "none", preparation, Calibration("none", offset_s))
        own = Examples.of(seen, manifest, radio).in_slots(slots)
        examples.append(replace(own, window=own.window + count))
        windows.append(seen.windows)
        count += len(seen.windows)
    return Examples.concatenate(examples), PreparedWindows.concatenate(windows)
