"""How much work one round may take on, so that overload costs data and not latency."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import thread_time

ROUND_S = 0.1
LEAST = 2048


class Budget:
    """As many items as this thread has lately done in ROUND_S of processor time."""

    def __init__(self) -> None:
        self.items = 4 * LEAST

    @contextmanager
    def spent_on(self, items: int) -> Iterator[None]:
        start = thread_time()
        yield
        if items >= LEAST // 2:  # smaller rounds measure the fixed cost
            self.items = max(LEAST, int(items * ROUND_S / max(thread_time() - start, 1e-4)))
