"""A TCP proxy on loopback that can hold its streams up, or slow them down."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

from cirloc_shared.address import Address


class Proxy:
    def __init__(self, target, bytes_per_s=None):
        self._bytes_per_s = bytes_per_s
        self._target, self._flowing = target.resolve()[1], threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self._listener.getsockname())
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def stalled(self):
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                for source, sink in (ends, ends[::-1]):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=(source, sink), daemon=True).start()

    def _copy(self, source, sink):
        with source:
            with suppress(OSError):
                while (data := source.recv(1 << 16)) and self._flowing.wait():
                    if self._bytes_per_s:
                        time.sleep(len(data) / self._bytes_per_s)
                    sink.sendall(data)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
