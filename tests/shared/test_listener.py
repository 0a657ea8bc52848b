import json
import random

import numpy as np
import pytest

from cirloc_shared import schema, tag_addresses
from cirloc_shared.errors import CirlocError
from cirloc_shared.ieee802154 import sender
from cirloc_shared.listener import Parser
from cirloc_shared.preparation import Preparation
from cirloc_shared.site import Radio, Site
from tests import boards
from tests.boards import BOOT, RADIO, TROLLEY, TWINS, VISITOR

LONG = "9204b2cf86c10204"  # TROLLEY, as it is sent
TAPS = np.arange(32).reshape(16, 2) * 8000 - 2**17  # 18 bits
GOOD = boards.line(7, 100_000, "c501" + LONG, (745 * 64 + 12, TAPS))


@pytest.mark.parametrize(
    ("frame", "address"),
    [
        (f"c5 93 {LONG} 0204", TROLLEY),  # a blink
        (f"56 93 {LONG}", TROLLEY),  # Decawave's own
        ("85 93 2b1a", VISITOR),
        ("ad05 cade ffff 2b1a", VISITOR),  # multipurpose, with a PAN and no sequence number
        ("4188 07 cade 3412 2b1a 1001", VISITOR),  # data, with the PAN compressed
        ("0188 07 cade 3412 cade 2b1a", VISITOR),
        (f"41c8 07 cade ffff {LONG}", TROLLEY),
        (f"41cc 07 cade 0102030405060708 {LONG}", TROLLEY),
        ("418c 07 cade 0102030405060708 2b1a", VISITOR),
        ("0080 07 cade 2b1a ffcf", VISITOR),  # a beacon
        (f"41ec 07 0102030405060708 {LONG}", TROLLEY),  # of 2015: two long addresses, no PAN
        (f"01ec 07 cade 0102030405060708 {LONG}", TROLLEY),
        ("41a9 cade ffff 2b1a", VISITOR),  # of 2015, with no sequence number
        ("0200 07", None),  # an acknowledgement
        ("4188 07 cade 3412 feff", None),  # a device that has no short address yet
        ("c5 93 9204b2cf86c102", None),
        ("", None),
    ],
)
def test_the_sender_of_a_frame(frame, address):
    assert sender(bytes.fromhex(frame)) == address


def site(**tables):
    document = schema.to_document(boards.SITE) | tables
    return schema.parse(Site, json.dumps(document).encode(), "json", "site")


def test_tags_are_listed_and_named_by_address_and_their_ids_never_change():
    typed = [TROLLEY.lower(), TROLLEY.replace(":", "-"), "0x0402C186CFB20492"]
    listed = site(tags=[{"address": typed[0], "name": "a"}, {"address": "0x5", "name": "b"}])
    assert [(tag.id, tag.address) for tag in listed.tags] == [(8170459, TROLLEY), (5, "0x0005")]
    assert {boards.SITE.tag_id(text) for text in typed} == {8170459}
    assert schema.parse(Site, schema.to_json(listed).encode(), "json", "") == listed


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ([{"address": "04:02:C1"}], r"tags\[0\].address: '04:02:C1' is not an address"),
        ([{"address": 0x1A2B}], "must be in quotes"),
        ([{"id": TROLLEY}], "did you mean `address`"),
        ([{"id": 3, "address": TROLLEY}], "leave it out"),
        ([{"address": TROLLEY}] * 2, "is given 2 times"),
        ([{"address": each} for each in TWINS], f"{TWINS[0]} and {TWINS[1]} both have the id"),
    ],
)
def test_mistakes_in_addresses_are_named(tags, message):
    with pytest.raises(CirlocError, match=message):
        site(tags=[tag | {"name": str(i)} for i, tag in enumerate(tags)])


def test_each_layout_gives_the_window_that_its_driver_read():
    two = json.loads(GOOD) | {"ts": [100_000, 99], "rssi": [-80.5, None]}
    two["cir"].append({"o": 0, "fp_idx": 1.0, "real": [0] * 16, "imag": [0] * 16})
    early = boards.line(7, 100_000, "c501" + LONG, (745 * 64 + 12, TAPS), "cir0")
    wrapping = boards.line(7, 100, "c501" + LONG, (745 * 64 + 40, np.tile(TAPS, (2, 1))))
    lines = [GOOD, json.dumps(two, sort_keys=True), early, early.replace('"ts"', '"ts0"'), wrapping]
    frames, skipped = Parser(RADIO).parse(lines)
    up, nearest = 100_000 - 12 - 3 * 64, 100_000 - 12 - 4 * 64
    starts = [up, up, nearest, nearest, 2**40 + 100 - 40 - 3 * 64]
    assert (frames.windows.window_start.tolist(), skipped) == (starts, {})
    assert (frames.windows.cir == TAPS).all()
    assert set(frames.windows.tag) == {tag_addresses.tag_id(TROLLEY)}


@pytest.mark.parametrize("layout", ["cir", "cir0"])
@pytest.mark.parametrize("rounds_up", [True, False])
def test_the_taps_show_how_the_driver_rounds(layout, rounds_up):
    heard, parser = boards.log("a", layout=layout, rounds_up=rounds_up), Parser(RADIO)
    starts = [parser.parse([each.line])[0].windows.window_start[0] for each in heard]
    assert starts[100:] == [each.window_start for each in heard[100:]]


@pytest.mark.parametrize("kind", ["link", "timing"])
def test_a_frame_with_no_cir_is_a_time_alone(kind):
    bare = [boards.line(7, 5000, "c501" + LONG), GOOD.split(',"real"')[0] + "}]}"]
    windows = Parser(RADIO).parse(bare)[0].windows
    prepared = Preparation(kind).preparer(RADIO)(windows.cir)
    assert prepared.usable.all()
    assert windows.window_start + 64 * prepared.shift_taps == pytest.approx([5000, 100_000], abs=48)


@pytest.mark.parametrize(
    ("line", "frames", "reason"),
    [
        (BOOT, 0, "message"),
        ('{"utime": 5,"msg": "cir_dw1000_pkg_init"}', 0, "message"),
        ("\xf0\x00\x9e", 0, "message"),
        (GOOD[:90], 0, "cut line"),
        (GOOD[30:], 0, "cut line"),
        (GOOD[90:], 0, "cut line"),
        (GOOD[:90] + GOOD, 1, "cut line"),
        (GOOD.replace("c501", "01"), 0, "cut line"),
        (GOOD.replace("-131072,", ""), 0, "cut line"),
        (GOOD.replace("[100000]", "[0]"), 0, "no first path"),
        (boards.line(7, 9, "020007"), 0, "no sender"),
        (boards.line(7, 9, "c501" + LONG, (64, TAPS[:8])), 0, "taps"),
        (f"001234 compat> {GOOD}\r", 1, None),
        (GOOD + GOOD, 2, None),
    ],
)
def test_what_is_no_frame_is_counted(line, frames, reason):
    found, skipped = Parser(RADIO).parse([line, "\r"])
    assert (len(found), skipped) == (frames, {reason: 1} if reason else {})


def test_every_damaged_line_is_taken_or_counted():
    rng, parser = random.Random(0), Parser(RADIO)
    junk = ["", "", "[", "{", '"', "-", ".5", "e999", "null", "NaN", "9" * 30, "[" * 5000, "true"]
    for _ in range(3000):
        start = rng.randrange(len(GOOD))
        damaged = GOOD[:start] + rng.choice(junk) + GOOD[start + rng.choice([0, 1, 2, 6, 40]) :]
        frames, skipped = parser.parse([damaged])
        assert len(frames) + skipped.total() >= 1
        assert np.isfinite(frames.windows.cir).all()


def test_another_radio_is_refused():
    with pytest.raises(CirlocError, match="counter_bits = 40"):
        Parser(Radio(998.4e6, 63.8976e9, 16))
