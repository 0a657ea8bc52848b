"""The address behind each tag's id, as the agents and the site file give it. It does no I/O."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from cirloc_shared import tag_addresses
from cirloc_shared.site import Site
from cirloc_shared.status import Alarm
from cirloc_shared.tag_addresses import MAX_ADDRESSES, RETELL_NS

GONE_NS = 3 * RETELL_NS
"""A tag whose address no agent has told for so long is no longer heard."""
MOST_ALARMS = 10


class _Heard(NamedTuple):
    address: str
    told_ns: int


class AddressBook:
    """Other threads may read `addresses`, which is replaced and never changed."""

    def __init__(self, site: Site) -> None:
        self.addresses: dict[int, str] = {}  # by id
        self._heard = OrderedDict[int, _Heard]()  # by id, the earliest first
        self._collisions: dict[int, tuple[str, _Heard]] = {}  # by id: its owner, and the other
        self.use(site)

    def use(self, site: Site) -> None:
        self._listed = site.tag_addresses
        self._publish()

    def learn(self, addresses: Iterable[str], now_ns: int) -> None:
        changed = False
        for address in map(tag_addresses.parse, islice(addresses, MAX_ADDRESSES)):
            tag, heard = tag_addresses.tag_id(address), _Heard(address, now_ns)
            before = self._heard.get(tag, heard)
            present = before if now_ns - before.told_ns < GONE_NS else heard
            if (owner := self._listed.get(tag, present.address)) != address:
                self._collisions[tag] = owner, heard
                continue
            self._heard[tag] = heard
            self._heard.move_to_end(tag)
            changed |= self.addresses.get(tag) != address
        while len(self._heard) > MAX_ADDRESSES:
            self._collisions.pop(self._heard.popitem(last=False)[0], None)
        if changed:
            self._publish()

    def forget(self, tag: int) -> None:
        self._heard.pop(tag, None)
        self._collisions.pop(tag, None)
        self._publish()

    def alarms(self, now_ns: int) -> Iterator[Alarm]:
        self._collisions = {
            tag: (owner, other)
            for tag, (owner, other) in self._collisions.items()
            if now_ns - other.told_ns < GONE_NS
        }
        for tag, (owner, other) in islice(self._collisions.items(), MOST_ALARMS):
            yield Alarm(
                "address collision",
                owner,
                f"tags {owner} and {other.address} both have the id {tag}, so their positions "
                "are mixed; give one of them another address",
            )

    def _publish(self) -> None:
        self.addresses = {tag: each.address for tag, each in self._heard.items()} | self._listed
