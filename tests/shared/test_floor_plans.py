import pytest
from click.testing import CliRunner

from cirloc_deploy.cli import main
from cirloc_shared import wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError

PNG = b"\x89PNG\r\n\x1a\n and so on, to IEND\xaeB`\x82"


@pytest.fixture
def site_file(tmp_path):
    CliRunner().invoke(main, ["new-site", "--out", str(path := tmp_path / "site.toml")])
    floor = '[[floors]]\nname = "attic"\nplan = "attic.png"\ncorners = [[0, 0], [30, 20]]\n'
    path.write_text(path.read_text() + floor)
    return path


def test_a_plan_travels_to_the_server_and_not_to_agents(site_file):
    site_file.with_name("attic.png").write_bytes(PNG)
    bundle = wire.unpack_bundle(wire.pack_bundle(Bundle.read(site_file)))
    assert bundle.manifest.plan(bundle.manifest.site.floors[-1]) == PNG
    part = bundle.part("north-west")
    assert part.encoder_id == bundle.encoder_id
    assert b"attic" not in part.manifest_json
    assert b"trolley" not in part.manifest_json


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file"),
        (b"\xff\xd8\xff", "not in the format PNG"),
        (PNG[:-5], "cut off"),
        (PNG * 10**6, "over 8 MB"),
    ],
    ids=["missing", "a JPEG", "cut off", "too large"],
)
def test_a_bad_plan_is_refused_but_an_agent_needs_none(site_file, content, message):
    if content:
        site_file.with_name("attic.png").write_bytes(content)
    with pytest.raises(CirlocError, match=rf"floors\[\d\].plan: .*{message}"):
        Bundle.read(site_file)
    assert not Bundle.read(site_file, "north-west").manifest.plans
