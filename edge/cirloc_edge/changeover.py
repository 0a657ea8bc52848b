"""Which encoder a window goes through, while the site changes from one bundle to the next."""

import logging
from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from cirloc_edge.encoder import Encoder
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import wire
from cirloc_shared.columns import Windows
from cirloc_shared.errors import CirlocError
from cirloc_shared.timebase import GATE_S, TimeBase, unwrap

log = logging.getLogger(__name__)

PATIENCE_NS = 1_500_000_000
"""If the announced radio time has not come by then, this receiver's clock is not to be trusted."""


class _Switch(NamedTuple):
    encoder: Encoder
    counter: int | None
    latest_ns: int


class Changeover:
    """`check` and `switch` are called from the uplink's thread, `divide` from the agent's."""

    def __init__(self, encoder: Encoder, receiver: str) -> None:
        self.current = self.newest = encoder  # they differ until an announced switch is made
        self._receiver = receiver
        self._base = TimeBase.of(encoder.manifest.site.radio)
        self._offered: Encoder | None = None
        self._switches = deque[_Switch]()  # one thread appends, and the other removes

    def check(self, offer: pb.BundleFiles) -> pb.Verdict:
        """Load and test this receiver's encoder from a server's bundle. It takes a while."""
        verdict = pb.Verdict()
        try:
            bundle = wire.unpack_bundle(offer)
            verdict.encoder_id = bundle.encoder_id
            wire.require_same_site(self.current.manifest, bundle.manifest)
            self._offered = Encoder(bundle, self._receiver)
        except CirlocError as error:
            verdict.problem = str(error)
            log.warning("refused the server's bundle: %s", error)
        return verdict

    def switch(self, order: pb.Switch, now_ns: int) -> None:
        """Use the offered encoder from the radio time of `order` on, or at once."""
        if self._offered is None or self._offered.id != order.encoder_id:
            raise CirlocError(f"the server's encoder {order.encoder_id} is not loaded")
        counter = order.counter if order.HasField("counter") else None
        self._switches.append(_Switch(self._offered, counter, now_ns + PATIENCE_NS))
        self.newest = self._offered
        log.info("changing to encoder %s", order.encoder_id)

    def divide(
        self, windows: Windows, watermark: int, now_ns: int, dropped: Counter[str]
    ) -> list[tuple[Encoder, Windows]]:
        """The windows of each encoder, the earlier ones first."""
        while len(self._switches) > 1:
            self.current = self._switches.popleft().encoder
        if not self._switches:
            return [(self.current, windows)]
        old, (new, counter, latest_ns) = self.current, self._switches[0]
        if counter is None or now_ns > latest_ns:
            self.current = self._switches.popleft().encoder
            return [(new, windows)]
        # Windows within a gate after the switch are left out: the other receivers may have begun
        # the same burst before it, and the burst would be split between the bundles.
        gate, bits = self._base.ticks(GATE_S), self._base.bits
        since = unwrap(self._base.counter(windows.window_start) - counter, 0, bits)
        if between := int(np.count_nonzero((since >= 0) & (since < gate))):
            dropped["changeover"] += between
        if unwrap(watermark - counter, 0, bits) >= gate:
            self.current = self._switches.popleft().encoder
        return [(old, windows[since < 0]), (new, windows[since >= gate])]
