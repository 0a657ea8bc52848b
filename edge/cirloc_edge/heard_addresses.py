"""The tags' addresses that an agent has to tell its servers. It does no I/O."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile

from cirloc_shared.tag_addresses import MAX_ADDRESSES, RETELL_NS


class HeardAddresses:
    """Each is due once for every stream, and again every RETELL_NS while its tag is heard."""

    def __init__(self) -> None:
        self.latest_ns = 0  # when the last one became due
        self._due_ns = OrderedDict[str, int]()  # the earliest first

    def note(self, addresses: Iterable[str], now_ns: int) -> None:
        for address in addresses:
            if now_ns - self._due_ns.get(address, -RETELL_NS) >= RETELL_NS:
                self._due_ns[address] = self.latest_ns = now_ns
                self._due_ns.move_to_end(address)
        while len(self._due_ns) > MAX_ADDRESSES:
            self._due_ns.popitem(last=False)

    def due_after(self, told_ns: int) -> list[str]:
        """The earliest first."""
        due = takewhile(lambda address: self._due_ns[address] > told_ns, reversed(self._due_ns))
        return list(due)[::-1]
