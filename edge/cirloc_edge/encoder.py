"""One receiver's half of the network: windows in, records out."""

from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Cir, Records, Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.litert import Runner
from cirloc_shared.preparation import Prepared
from cirloc_shared.timebase import TimeBase

BLOCK_TAPS = 65536
"""Windows are prepared in blocks of this many taps, which stay in the processor's cache."""


class Encoder:
    def __init__(self, bundle: Bundle, receiver: str) -> None:
        manifest = self.manifest = bundle.manifest
        manifest.site.index(receiver)
        # Once glibc has freed a large block, it stops handing smaller ones back to the kernel.
        # Without this, page faults can triple the cost of preparation.
        np.empty(4 << 20, np.uint8)
        self.id = bundle.encoder_id
        self._base = TimeBase.of(manifest.site.radio)
        self._prepare = manifest.preparation.preparer(manifest.site.radio)
        entry = manifest.encoders.get(receiver)
        self._run = Runner(bundle.file(entry.file), entry.file) if entry else None
        self._serve(receiver)

    def for_receiver(self, receiver: str) -> Self:
        """The encoder of another receiver with the same file. The two share their interpreters."""
        other = copy(self)
        other._serve(receiver)
        return other

    def _serve(self, receiver: str) -> None:
        entry = self.manifest.encoders.get(receiver)
        self.radio = np.array(entry.radio if entry else (), np.float32)
        if self.manifest.test.cir:
            self._check(receiver)

    def __call__(
        self, windows: Windows, radio: NDArray[np.float32] | None = None
    ) -> tuple[Records, NDArray[np.bool_]]:
        """A record for each window, and which of them are worth sending; see `Prepared.usable`.

        `radio` [window, trait] is for windows of several receivers with the same file.
        """
        count, step = len(windows), max(32, BLOCK_TAPS // windows.cir.shape[1] // 128 * 128)
        latents = np.empty((count, self.manifest.latents), self.manifest.latent_type)
        shift_taps, usable = np.empty(count, np.float32), np.empty(count, bool)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            own = None if radio is None else radio[rows]
            prepared, latents[rows] = self.encode(windows.cir[rows], own)
            shift_taps[rows], usable[rows] = prepared.shift_taps, prepared.usable
        t_cir = self._base.counter(windows.window_start, np.where(usable, shift_taps, 0))
        return Records(windows.tag, t_cir, latents), usable

    def encode(
        self, cir: Cir, radio: NDArray[np.float32] | None = None
    ) -> tuple[Prepared, NDArray[Any]]:
        """Prepare [window, tap, 2] taps, and make their [window, latent] latents."""
        prepared = self._prepare(cir)
        if self._run is None:
            return prepared, np.empty((len(cir), 0))
        inputs = prepared.inputs
        if len(self.radio):
            radio = self.radio[None].repeat(len(cir), axis=0) if radio is None else radio
            inputs = inputs | {"radio": radio}
        return prepared, self._run(**inputs)["latents"]

    def _check(self, receiver: str) -> None:
        test = self.manifest.test
        try:
            prepared, latents = self.encode(np.array(test.cir, np.float32))
            good = np.allclose(prepared.shift_taps, test.shift_taps, atol=0.01)
            if entry := self.manifest.encoders.get(receiver):
                # Integer kernels round differently from one processor to another.
                tolerance = 4 if self.manifest.latent_type == "int8" else 0.01
                good &= np.allclose(latents, entry.test_latents, atol=tolerance)
        except (ValueError, KeyError, IndexError, RuntimeError):
            good = False
        if not good:
            raise CirlocError(f"the encoder of receiver {receiver!r} fails its test vectors")
