"""The client's streams, one to each server, merged and kept open."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, Self, TypeVar

import grpc

from cirloc_protos.cirloc_pb2_grpc import LocationsStub
from cirloc_shared import channels
from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from cirloc_shared.lasting_channel import LastingChannel

CONNECT_S = 5.0
_FINAL = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNIMPLEMENTED,
)

Item = TypeVar("Item")


@contextmanager
def explained(address: Address) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        problem = error.details()
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            problem = f"no server answers, or its TLS differs from ours ({problem})"
        elif error.code() == grpc.StatusCode.UNIMPLEMENTED:
            problem = "the server's release of cirloc is too old for this; upgrade it"
        raise CirlocError(f"{address}: {problem}") from error


class Streams(Generic[Item]):
    """Each server has a thread that calls `read` with a stub, and again whenever that ends.

    It is made once every server has given an item. `broke` is told of each break after that.
    """

    def __init__(
        self,
        servers: Sequence[Address],
        security: channels.Security,
        read: Callable[[Any], Iterator[Item]],
        broke: Callable[[Address], None],
    ) -> None:
        self._read, self._broke = read, broke
        self._channels = [LastingChannel(address, security, LocationsStub) for address in servers]
        self._queue = queue.Queue[Item | CirlocError](64)
        self._closed, self._outcomes = threading.Event(), queue.Queue[CirlocError | None]()
        for arguments in zip(servers, self._channels, strict=True):
            threading.Thread(target=self._follow, args=arguments, daemon=True).start()
        for _ in servers:
            if error := self._outcomes.get():
                self.close()
                raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the iteration. It may be called from another thread."""
        self._closed.set()
        for channel in self._channels:
            channel.close()

    def _items(self) -> Iterator[Item]:
        while not (self._closed.is_set() and self._queue.empty()):
            try:
                item = self._queue.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(item, CirlocError):
                raise item
            yield item

    def _follow(self, address: Address, channel: LastingChannel) -> None:
        give_up_s: float | None = time.monotonic() + CONNECT_S
        while not self._closed.is_set():
            was_open = False
            try:
                with explained(address):
                    for item in self._read(channel.stub()):
                        was_open = True
                        if give_up_s:
                            self._outcomes.put(give_up_s := None)
                        self._put(item)
            except ValueError:  # the channel is closed
                return
            except CirlocError as error:
                code = error.__cause__.code()  # type: ignore[union-attr]
                if give_up_s and (
                    code != grpc.StatusCode.UNAVAILABLE or time.monotonic() > give_up_s
                ):
                    self._outcomes.put(error)
                    return
                if code in _FINAL:
                    self._put(error)
                    return
            if was_open and not self._closed.is_set():
                self._broke(address)
            self._closed.wait(channels.RECONNECT_S)

    def _put(self, item: Item | CirlocError) -> None:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._queue.put(item, timeout=0.1)
                return
