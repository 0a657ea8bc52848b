import json
from dataclasses import dataclass, field

import numpy as np
import pytest

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.processes import LocalSite
from cirloc_shared import schema
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import MAX_TAG_ID, Radio, Receiver, Site, Tag, TagHeights
from tests.support import succeed


def site(receivers_z=(4, 5, 6), **keys):
    places = [None if z is None else (i, i * i, z) for i, z in enumerate(receivers_z)]
    receivers = tuple(Receiver(str(i), place) for i, place in enumerate(places))
    return Site(Radio(1e8, 1e8, 60), receivers, **keys)


@pytest.mark.parametrize(
    ("receivers_z", "keys", "expected"),
    [
        ((4, 5, 6), {}, (0, 6)),
        ((1, 1, 1), {}, (0, 2.5)),  # on tripods, below a carried tag
        ((0, 0, 0), {}, (-10, 0)),  # the origin is at the receivers
        ((-1, -2, -3), {}, (-13, -1)),  # the origin is at the roof
        ((None, None, None), {}, (0, 10)),
        ((4, 5, 6), {"floor_m": 5}, (5, 7.5)),
        ((4, 5, 6), {"ceiling_m": 2}, (0, 2)),
        ((0, 0, 0), {"floor_m": 0, "ceiling_m": 1}, (0, 1)),
    ],
)
def test_floor_and_ceiling(receivers_z, keys, expected):
    assert site(receivers_z, **keys).z_range_m == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"floor_m": 3, "ceiling_m": 3}, "ceiling_m: .* must be above the floor, at 3 m"),
        ({"ceiling_m": -1}, "ceiling_m: .* must be above the floor, at 0 m"),
        ({"ceiling_m": 6000}, "ceiling_m: .* 1000 m at most"),
        ({"floor_m": -6000}, "floor_m: .* 1000 m at most"),
        ({"floor_m": 1, "tags": (Tag(1, "a", 0.9),)}, r"tags\[0\].height_m: 0.9 m"),
        ({"ceiling_m": 2, "tags": (Tag(1, "a"), Tag(2, "b", 2.1))}, r"tags\[1\].height_m: 2.1 m"),
        ({"tags": (Tag(1, "a", 130),)}, "height_m: 130 m .* in metres"),
    ],
)
def test_heights_that_cannot_be_are_refused(keys, message):
    with pytest.raises(CirlocError, match=message):
        site(**keys)


def test_a_tag_with_a_height_needs_no_name():
    tags = (Tag(1, height_m=1.0), Tag(2, height_m=1.0), Tag(3, "crane"))
    assert site(tags=tags).tag_names == {3: "crane"}
    with pytest.raises(CirlocError, match="name: this key is missing"):
        Tag(4)


def test_heights_survive_json_and_leave_no_trace_when_absent():
    given = site(floor_m=0.0, tags=(Tag(1, "crane", 9.0), Tag(2, "skid", 0.0), Tag(3, "worn")))
    assert schema.parse(Site, schema.to_json(given).encode(), "json", "test") == given
    plain = schema.to_json(site(tags=(Tag(3, "worn"),)))
    assert not any(key in plain for key in ("floor_m", "ceiling_m", "height_m"))


def test_only_marked_fields_are_left_out():
    @dataclass
    class Document:
        old: int = 0
        number: int = field(default=3, metadata=schema.OMIT_DEFAULT)
        table: dict[str, int] = field(default_factory=dict, metadata=schema.OMIT_DEFAULT)

    assert json.loads(schema.to_json(Document())) == {"old": 0}
    assert schema.to_document(Document(0, 0, {"a": 1})) == {
        "old": 0,
        "number": 0,
        "table": {"a": 1},
    }


@pytest.mark.parametrize("count", [0, 1, 200])
def test_known_heights_are_looked_up_like_a_dict(count):
    random = np.random.default_rng(count)
    ids = np.array([MAX_TAG_ID, 0, *random.choice(MAX_TAG_ID, 400, replace=False)], np.uint32)
    known = {int(tag): int(random.integers(0, 20)) / 4 for tag in ids[:count]}
    tags = tuple(Tag(tag, str(tag), known.get(tag)) for tag in ids[:300].tolist())
    asked = random.permutation(np.tile(ids, 2))
    expected = [known.get(tag, np.nan) for tag in asked.tolist()]
    np.testing.assert_array_equal(TagHeights(site(tags=tags))(asked), expected)


def test_a_server_takes_a_tag_with_no_name(tmp_path):
    succeed("cirloc", "new-site", "--out", path := tmp_path / "site.toml")
    path.write_text(path.read_text() + "[[tags]]\nid = 7\nheight_m = 2\n")
    with LocalSite(path, tmp_path) as local, Client(local.start_server().address).subscribe([7]):
        assert "Traceback" not in local.servers[0].log.read_text()


SQUARE = [[0, 0], [4, 0], [4, 4], [0, 4]]


def with_tables(**tables):
    document = schema.to_document(site(tags=(Tag(1, group="people"),))) | tables
    return schema.parse(Site, json.dumps(document).encode(), "json", "test")


@pytest.mark.parametrize("odd_one", range(3))
def test_both_ways_to_store_an_accent_are_one_group(odd_one):
    tag, group, zone = ("Ga\u0308ste" if i == odd_one else "G\u00e4ste" for i in range(3))
    zones = [{"name": "a", "polygon": SQUARE, "groups": [zone]}]
    given = with_tables(tags=[{"id": 1, "group": tag}], groups=[{"name": group}], zones=zones)
    assert given.tags[0].group == given.groups[0].name == given.zones[0].groups[0]


def test_zones_groups_and_floors_survive_json_and_leave_no_trace_when_absent():
    closed_and_concave = [[0, 0], [4, 0], [4, 4], [2, 1], [0, 4], [0, 2], [0, 0]]
    given = with_tables(
        groups=[{"name": "carts", "keep_days": 0.5}],
        zones=[{"name": "a", "polygon": closed_and_concave, "groups": ["people", "carts"]}],
        floors=[{"name": "top", "z": [3, 6], "plan": "top.PNG", "corners": [[0, 0], [9, 9]]}],
    )
    assert schema.parse(Site, schema.to_json(given).encode(), "json", "test") == given
    assert given.tag_groups == {1: "people"}
    plain = schema.to_json(site(tags=(Tag(3, "worn"),)))
    assert not any(key in plain for key in ("group", "zones", "floors"))


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("zones", {"polygon": SQUARE[:2]}, r"zones\[0\].polygon: 2 corners"),
        ("zones", {"polygon": [[0, 0], [4, 0], [0, 4], [4, 4]]}, "edges cross"),
        ("zones", {"polygon": [[0, 0], [1, 1], [3, 3]]}, "on one line"),
        ("zones", {"polygon": [[0, 0], [1e300, 1], [3, 3]]}, "from the origin"),
        ("zones", {"polygon": SQUARE, "z": [3, 0]}, "z: give the lowest"),
        ("zones", {"polygon": SQUARE, "groups": ["poeple"]}, "no tag has the group 'poeple'"),
        ("zones", {"polygon": SQUARE, "name": ""}, "1 to 64 printable"),
        ("groups", {"name": "People"}, "also spelt"),
        ("groups", {"name": "\N{FULLWIDTH LATIN SMALL LETTER P}eople."}, "also spelt"),
        ("groups", {"keep_days": 0}, "keep_days: must be above 0"),
        ("floors", {"plan": "a.pdf"}, ".png or an .svg"),
        ("floors", {"plan": "a.png"}, "corners: this key is missing"),
        ("floors", {"plan": "a.png", "corners": [[0, 9], [9, 0]]}, "lower left"),
    ],
)
def test_mistakes_in_zones_groups_and_floors_are_named(table, keys, message):
    with pytest.raises(CirlocError, match=message):
        with_tables(**{table: [{"name": "a"} | keys]})
