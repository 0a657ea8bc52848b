"""Where positions and events go beside the gRPC subscribers: the map, MQTT and the history."""

from typing import Protocol

from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Positions
from cirloc_shared.events import Events


class Output(Protocol):
    name: str

    @property
    def unsent(self) -> int:
        """Positions that it had to give up."""

    def publish(self, positions: Positions, manifest: Manifest) -> None:
        """Take positions that were fused with `manifest`. Fusion waits, so it must not block."""

    def publish_events(self, events: Events, manifest: Manifest) -> None:
        """Take one event or more. It must not block either."""

    def forget(self, tag: int) -> None:
        """Drop what it holds of a tag that is being erased, without blocking."""

    def close(self) -> None: ...
