from dataclasses import replace

from cirloc_central.address_book import GONE_NS, AddressBook
from cirloc_edge.heard_addresses import HeardAddresses
from cirloc_shared.site import Tag
from cirloc_shared.tag_addresses import MAX_ADDRESSES, RETELL_NS, tag_id
from tests.boards import TWINS
from tests.outputs import SITE

ONE, TWIN = TWINS
ID = tag_id(ONE)


def test_a_collision_raises_an_alarm_while_both_tags_are_heard():
    book, agents = AddressBook(SITE), {ONE: HeardAddresses(), TWIN: HeardAddresses()}

    def hear(addresses, start_s, end_s):
        for now_ns in range(start_s * 10**9, end_s * 10**9, 10**9):
            for address in addresses:
                agents[address].note([address], now_ns)
                book.learn(agents[address].due_after(now_ns - 1), now_ns)
        return [alarm.message for alarm in book.alarms(now_ns)]

    assert not hear([ONE], 1, 100)
    (message,) = hear([ONE, TWIN], 100, 400)
    assert f"{ONE} and {TWIN} both have the id {ID}" in message
    assert book.addresses == {ID: ONE}
    assert not hear([TWIN], 400, 400 + (2 * GONE_NS + RETELL_NS) // 10**9)
    assert book.addresses == {ID: TWIN}


def test_no_tag_takes_the_id_of_a_listed_one():
    book = AddressBook(replace(SITE, tags=(Tag(ID, "crane", address=ONE),)))
    book.learn([TWIN], 0)
    assert [alarm.kind for alarm in book.alarms(0)] == ["address collision"]
    assert book.addresses == {ID: ONE}


def test_the_addresses_that_were_heard_last_are_kept():
    book, agent = AddressBook(SITE), HeardAddresses()
    addresses = [f"0x{number:04X}" for number in range(MAX_ADDRESSES + 5)]
    agent.note(addresses, 1)
    assert agent.due_after(0) == addresses[5:]
    book.learn(addresses[:5], 1)
    book.learn(agent.due_after(0), 1)
    assert list(book.addresses.values()) == addresses[5:]
