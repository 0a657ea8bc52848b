import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from cirloc_deploy.cli import main
from cirloc_deploy.hosts.certificates import file_name, issue
from cirloc_deploy.hosts.deployment import Settings, deploy
from cirloc_shared.bundle import Bundle, EncoderEntry, sha256
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import read_site
from tests.outputs import MANIFEST
from tests.support import succeed
from tests.units import command_of

ODD = '-a "b" 100% $HOME; \\'
PREFIX = Path(sys.executable).parent.parent


@pytest.fixture
def site_file(tmp_path):
    """The shipped example, with an awkward name, a serial port, shared hosts and two servers."""
    CliRunner().invoke(main, ["new-site", "--out", str(path := tmp_path / "site.toml")])
    text = path.read_text().replace('"south-west"', f"'{ODD}'").replace("# proxy =", "proxy =")
    text = text.replace("# host =", "host =").replace('east"\n', 'east"\nhost = "edge-north"\n', 1)
    for key in ("floor_m", "ceiling_m", "height_m"):
        text = text.replace(f"# {key} =", f"{key} =")
    text = text.replace('listen = "192.168.13.1:5600"', 'source = "listener:/dev/ttyACM0@460800"')
    path.write_text(text + '[[servers]]\naddress = "b.example:50051"\n')
    return path


@pytest.fixture
def stand_in(site_file, tmp_path):
    """A bundle whose files are not models: deploying only hands them out."""
    site = replace(read_site(site_file), tags=(), floor_m=None, ceiling_m=None)
    site = replace(site, reference_tags=site.reference_tags[:1])
    encoders = {name: EncoderEntry(f"e{i}.tflite", 1.0, 0) for i, name in enumerate(site.names)}
    files = {name: name.encode() for name in ["head.tflite", *(e.file for e in encoders.values())]}
    hashes = {name: sha256(content) for name, content in files.items()}
    model = {"head": "tflite", "latents": 8, "encoders": encoders, "sha256": hashes}
    (path := tmp_path / "bundle").mkdir()
    Bundle(replace(MANIFEST, site=site, **model), files).write(path)
    return path


def test_each_host_gets_its_own_part_and_no_more(site_file, stand_in, tmp_path):
    issue(read_site(site_file), certs := tmp_path / "certs")
    out, settings = tmp_path / "out", Settings(certs, history=True, prefix=PREFIX)
    hosts = deploy(site_file, stand_in, out, settings)
    assert set(hosts) == {
        "edge-north",
        "south-east",
        file_name(ODD),
        "10.0.0.4",
        "10.0.0.5",
        "b.example",
    }
    assert len(hosts["edge-north"]) == 2
    own = out / "south-east/etc/cirloc/agent-south-east"
    assert [path.name for path in (out / "south-east").rglob("*.tflite")] == ["e2.tflite"]
    part = Bundle.read(own / "bundle", "south-east")
    assert b"trolley" not in part.manifest_json
    whole = Bundle.read(out / "b.example/etc/cirloc/server-1/bundle")
    assert whole.manifest.site.tags[0].name == "survey trolley"
    assert (whole.manifest.site.floor_m, whole.manifest.site.ceiling_m) == (0, 6)
    assert (len(whole.files), whole.encoder_id) == (5, part.encoder_id)
    assert [tag.id for tag in part.manifest.site.reference_tags] == [1001, 1002]
    assert whole.manifest.calibration.pending_tags == (1002,)
    secret = (certs / "authority/key.pem").read_bytes()
    for path in filter(Path.is_file, out.rglob("*")):
        assert secret not in path.read_bytes()
        if b"PRIVATE KEY" in path.read_bytes() or "password" in path.name:
            assert path.stat().st_mode & 0o777 == 0o600
    words = command_of(out / file_name(ODD), hosts[file_name(ODD)][0])[0]
    assert {f"--receiver={ODD}", "--source=listener:/dev/ttyACM0@460800"} < set(words)
    assert "--fpga=192.168.12.2" in command_of(out / "south-east", hosts["south-east"][0])[0]
    for unit in out.rglob("*.service"):
        serial, text = unit.is_relative_to(out / file_name(ODD)), unit.read_text()
        assert ("=dialout" in text, "PrivateDevices=yes" in text) == (serial, not serial)
    assert [w for w in words if "--central" in w] == [
        f"--central=10.0.0.4:{p}" for p in (50060, 50061)
    ]

    password = out / "10.0.0.5/etc/cirloc/server-0/map-password"
    before = password.read_text()
    deploy(site_file, None, out, settings, force=True)
    assert password.read_text() == before
    assert Bundle.read(own / "bundle", "south-east").manifest.head == "none"
    assert not any(b"trolley" in path.read_bytes() for path in own.rglob("*") if path.is_file())
    whole = Bundle.read(out / "b.example/etc/cirloc/server-1/bundle")
    assert whole.manifest.site == read_site(site_file)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.skipif(not Path("/usr/sbin/haproxy").exists(), reason="needs haproxy")
def test_systemd_accepts_the_units_and_finds_them_hardened(site_file, stand_in, tmp_path):
    succeed("cirloc", "certs", site_file, "--out", tmp_path / "certs")
    options = ("--certs", tmp_path / "certs", "--prefix", PREFIX, "--capture")
    succeed("cirloc", "deploy", site_file, stand_in, "--out", tmp_path / "out", *options)
    units = sorted((tmp_path / "out").rglob("*.service"))
    assert len(units) == 7
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    review = ["systemd-analyze", "security", "--offline=true", "--threshold=20", *units]
    subprocess.run(review, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("proxy =", "# proxy =", "proxy: missing"),
        ('listen = "192.168.12.1:5600"', "", r"receivers\[2\].listen: missing"),
        ('fpga = "192.168.12.2"', "", r"receivers\[2\].fpga: missing"),
        ("192.168.11.1", "192.168.10.1", "edge-north: port 5600 is used 2 times"),
        ("10.0.0.5:8443", "10.0.0.5:443", "443 is not from 1024"),
        ("b.example", "b.example\\n    server x", r"servers\[1\].address"),
        ("@460800", "@4608", r"receivers\[3\].source: the baud rate"),
        ("b.example", "c.example", "lacks c.example"),
        ("taps = 60", "taps = 64", "taps is 64, not 60"),
        ("[0.5, 19.5, 6.0]", "[1.5, 19.5, 6.0]", "'north-west' cannot be added, moved"),
    ],
)
def test_mistakes_write_nothing(site_file, stand_in, tmp_path, old, new, message):
    issue(read_site(site_file), tmp_path / "certs")
    with pytest.raises(CirlocError, match="needs TLS"):
        deploy(site_file, stand_in, tmp_path / "out", Settings())
    site_file.write_text(site_file.read_text().replace(old, new))
    with pytest.raises(CirlocError, match=message):
        deploy(site_file, stand_in, tmp_path / "out", Settings(tmp_path / "certs"))
    assert not (tmp_path / "out").exists()
