"""A channel for streams that reconnect for good, which keeps up with its server's name."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cirloc_shared.address import Address
from cirloc_shared.channels import Security, open_channel
from cirloc_shared.errors import CirlocError
from cirloc_shared.hosts import ip

LOOK_UP_S = 2.0


class LastingChannel:
    """gRPC waits up to 120 s after a failed look-up, and 30 s after a good one.

    A new channel looks at once, so one is opened while attempts keep failing. That is done only if
    the name resolves: without a name server, the old channel still has the last address.
    """

    def __init__(self, address: Address, security: Security, stub: Callable[[Any], Any]) -> None:
        self._address, self._security, self._make_stub = address, security, stub
        self._channel = open_channel(address, security)
        self._stub = stub(self._channel)
        self._lock, self._closed = threading.Lock(), False
        self._looking, self._resolved_s = False, -math.inf

    def stub(self) -> Any:
        """Call it for each attempt, once the last one has ended."""
        with self._lock, suppress(CirlocError):  # the certificates may be in mid-replacement
            if not self._closed and time.monotonic() - self._resolved_s < LOOK_UP_S:
                self._resolved_s = -math.inf
                old, self._channel = self._channel, open_channel(self._address, self._security)
                self._stub = self._make_stub(self._channel)
                old.close()
        if not (self._looking or ip(self._address.host)):
            self._looking = True
            threading.Thread(target=self._look_up, daemon=True).start()  # it can take a long time
        return self._stub

    def close(self) -> None:
        """End the attempt under way. Later ones raise ValueError."""
        with self._lock:
            self._closed = True
            self._channel.close()

    def _look_up(self) -> None:
        time.sleep(LOOK_UP_S)
        with suppress(CirlocError):
            self._address.resolve()
            self._resolved_s = time.monotonic()
        self._looking = False
