"""Some bursts that a model learned from. Later training repeats them, so as not to forget."""

import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Bursts
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site
from cirloc_shared.site_changes import unmoved
from cirloc_shared.timebase import TimeBase
from cirloc_training.links.fits import Floats, near, place_shares
from cirloc_training.links.observations import LEAST_LINKS, Observations, PreparedWindows

MEMORY = "memory.npz"
BURSTS_A_RECEIVER, LEAST_BURSTS = 150, 8000


@dataclass(frozen=True, slots=True)
class Memory:
    """Labelled bursts whose times are calibrated, so that they outlast a change of offsets."""

    seen: Observations
    surveyed: NDArray[np.bool_]  # [burst]; the others' labels are the model's own

    @classmethod
    def of(cls, seen: Observations, manifest: Manifest, surveyed: bool) -> "Memory":
        site, bursts = manifest.site, seen.bursts
        ticks = np.rint(manifest.calibration.offsets(site) * TimeBase.of(site.radio).rate_hz)
        t_cir = bursts.t_cir - ticks.astype(np.int64)[bursts.receiver]
        return cls(replace(seen, bursts=replace(bursts, t_cir=t_cir)), np.full(len(seen), surveyed))

    @classmethod
    def mixed(cls, parts: list["Memory"], site: Site) -> "Memory":
        """An even sample of all the places in `parts`, with only the windows that it needs."""
        parts = [each._thinned(site) for each in parts]
        seen = Observations.concatenate([each.seen for each in parts])
        return cls(seen, np.concatenate([each.surveyed for each in parts]))._thinned(site)

    @classmethod
    def read(cls, folder: Path, before: Site, site: Site) -> "Memory":
        """The memory of a model of `before`, less the receivers that `site` has moved or lost."""
        try:
            with np.load(folder / MEMORY) as saved:
                bursts = Bursts(*(saved[name] for name in Bursts.names()))
                windows = PreparedWindows(*(saved[name] for name in PreparedWindows.names()))
                position, surveyed = saved["position"], saved["surveyed"]
        except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise CirlocError(f"the model {folder} is damaged: {MEMORY}: {error!s:.200}") from error
        kept = unmoved(before, site)
        index = np.array([site.index(n) if n in kept else -1 for n in before.names], np.int16)
        bursts = replace(bursts, receiver=index[bursts.receiver])
        bursts = bursts.without(bursts.receiver < 0)
        enough = bursts.heard.sum(axis=1) >= LEAST_LINKS
        seen = Observations(windows, bursts, np.zeros(len(bursts)), position)
        return cls(seen[enough], surveyed[enough])

    def outside(self, visited: Floats) -> "Memory":
        """Without its own labels near [burst, 3] newer places. A survey's labels stay."""
        kept = self.surveyed | ~near(self.seen.position, visited)
        return Memory(self.seen[kept], self.surveyed[kept])

    def write(self, folder: Path) -> None:
        parts = (self.seen.bursts, self.seen.windows)
        columns = {name: getattr(part, name) for part in parts for name in part.names()}
        np.savez(folder / MEMORY, position=self.seen.position, surveyed=self.surveyed, **columns)

    def _thinned(self, site: Site) -> "Memory":
        seen, most = self.seen, max(LEAST_BURSTS, BURSTS_A_RECEIVER * len(site.receivers))
        share = place_shares(self.surveyed.astype(np.uint32), seen.position)
        rows = np.argsort(np.random.default_rng(0).random(len(seen)) / share)[:most]
        seen = seen[rows]
        used, link = np.unique(seen.bursts.latents, return_inverse=True)
        # Whose tag went where is not kept: tags may be people.
        tag = np.zeros(len(seen), np.uint32)
        bursts = replace(seen.bursts, tag=tag, latents=link.reshape(seen.bursts.heard.shape))
        kept = Observations(seen.windows[used], bursts, np.zeros(len(seen)), seen.position)
        return Memory(kept, self.surveyed[rows])
