"""Which encoder a window goes through, while the site changes from one bundle to the next."""

import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from cirloc_edge.encoder import Encoder
from cirloc_shared import wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.timebase import GATE_S, TimeBase, unwrap

PATIENCE_S = 1.5
"""If the announced radio time has not come by then, this receiver's clock is not to be trusted."""


class Changeover:
    """`offer` and `switch` are called from the uplink's thread, `divide` from the agent's."""

    def __init__(self, encoder: Encoder, receiver: str) -> None:
        self.current = encoder
        self._receiver = receiver
        self._base = TimeBase.of(encoder.manifest.site.radio)
        self._offered: Encoder | None = None
        self._next: tuple[Encoder, int | None, float] | None = None

    def offer(self, bundle: Bundle) -> None:
        """Load and test this receiver's encoder from a server's bundle."""
        wire.require_same_site(self.current.manifest, bundle.manifest)
        self._offered = Encoder(bundle, self._receiver)

    def switch(self, encoder_id: str, counter: int | None) -> None:
        """Use the offered encoder from the radio time `counter` on, or at once."""
        if self._offered is None or self._offered.id != encoder_id:
            raise CirlocError(f"the server's encoder {encoder_id} is not loaded")
        self._next = (self._offered, counter, time.monotonic() + PATIENCE_S)

    def divide(
        self, windows: Windows, watermark: int, dropped: Counter[str]
    ) -> Iterator[tuple[Encoder, Windows]]:
        if self._next is None:
            yield self.current, windows
            return
        encoder, counter, latest = self._next
        if counter is None or time.monotonic() > latest:
            self.current, self._next = encoder, None
            yield encoder, windows
            return
        # Windows within a gate after the switch are left out: the other receivers may have begun
        # the same burst before it, and the burst would be fused once with each bundle.
        gate, bits = self._base.ticks(GATE_S), self._base.bits
        since = unwrap(self._base.counter(windows.window_start) - counter, 0, bits)
        old, new = windows[since < 0], windows[since >= gate]
        dropped["changeover"] += int(np.count_nonzero((since >= 0) & (since < gate)))
        yield self.current, old
        if len(new):
            yield encoder, new
        if unwrap(watermark - counter, 0, bits) >= gate:
            self.current, self._next = encoder, None
