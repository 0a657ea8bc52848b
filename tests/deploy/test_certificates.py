import shutil
import ssl
from contextlib import suppress
from dataclasses import replace

import pytest
from click.testing import CliRunner

from cirloc_central.serving.revoked import key_id, read_revoked
from cirloc_deploy.cli import main
from cirloc_deploy.hosts.certificates import folder_name, issue, read_certificate, revoke
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Receiver, Server
from tests.outputs import MARKUP, SITE


def shake_hands(server, client, host):
    """The common name that the server sees."""
    ends, (up, down) = [], (ssl.MemoryBIO(), ssl.MemoryBIO())
    for folder, purpose, bios, side in (
        (server, ssl.Purpose.CLIENT_AUTH, (up, down), {"server_side": True}),
        (client, ssl.Purpose.SERVER_AUTH, (down, up), {"server_hostname": host}),
    ):
        context = ssl.create_default_context(purpose, cafile=folder / "ca.pem")
        context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        ends.append(context.wrap_bio(*bios, **side))
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert()["subject"][0][0][1]


def test_identities_hosts_and_keys(tmp_path):
    site = replace(SITE, servers=(Server("10.0.0.5:50051"),))
    issue(site, tmp_path / "a", ["rtls.example"], subscribers=["../mes"], admins=["ops"])
    issue(site, tmp_path / "b")
    server = tmp_path / "a/server"
    for identity in ("agent:a", f"agent:{MARKUP}", "subscriber:../mes", "admin:ops"):
        folder = tmp_path / "a" / folder_name(identity)
        for host in ("10.0.0.5", "rtls.example", "localhost"):
            assert shake_hands(server, folder, host) == identity
        assert (folder / "key.pem").stat().st_mode & 0o777 == 0o600
    for pair in (("a/server", "b/agent-a"), ("a/agent-b", "a/agent-a")):
        with pytest.raises(ssl.SSLError):
            shake_hands(*(tmp_path / name for name in pair), "localhost")
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(server, tmp_path / "a/agent-a", "other.example")


def test_renewal_keeps_identities_and_old_certificates_working(tmp_path):
    out = tmp_path / "certs"
    issue(SITE, out, ["rtls.example"], subscribers=["mes"], days=30)
    (old := tmp_path / "old").mkdir()
    for path in (out / "agent-a").iterdir():
        (old / path.name).write_bytes(path.read_bytes())
    assert [each.action for each in issue(SITE, out)] == ["kept"] + ["renewed"] * 5
    assert {each.action for each in issue(SITE, out)} == {"kept"}
    ends = (read_certificate(f / "cert.pem").not_valid_after_utc for f in (out / "agent-a", old))
    assert (next(ends) - next(ends)).days == 700
    changed = [
        each.folder.name for each in issue(SITE, out, ["b.example"]) if each.action != "kept"
    ]
    assert changed == ["server"]
    assert shake_hands(out / "server", old, "rtls.example") == "agent:a"
    (out / "authority/key.pem").unlink()
    with pytest.raises(CirlocError, match="pem is missing"):
        issue(SITE, out, renew=True)


def test_a_revoked_key_never_comes_back(tmp_path):
    issue(SITE, out := tmp_path / "certs", subscribers=["mes"])
    shutil.copytree(out, old := tmp_path / "old")
    for wrong, message in (("admin:mes", "no certificate"), ("server", "new authority")):
        with pytest.raises(CirlocError, match=message):
            revoke(out, ["agent:b", wrong])
    revoke(out, [f"agent:{MARKUP}"])
    revoke(out, [f"{out}/subscriber-mes/"])
    shutil.copytree(old / "subscriber-mes", out / "subscriber-mes")
    shutil.rmtree(out / "server")
    made = [each.folder.name for each in issue(SITE, out) if each.action == "made"]
    assert made == ["server", folder_name(f"agent:{MARKUP}")]
    assert not (out / "subscriber-mes").exists()
    keys = read_revoked(out / "server")
    assert set(keys.values()) == {f"agent:{MARKUP}", "subscriber:mes"}
    assert key_id(read_certificate(old / made[1] / "cert.pem")) in keys
    assert key_id(read_certificate(out / made[1] / "cert.pem")) not in keys


def test_mistakes_write_nothing(tmp_path):
    long = replace(SITE, receivers=(*SITE.receivers[:2], Receiver("x" * 59, (1, 1, 1))))
    for site, hosts, message in ((long, [], "1 to 58"), (SITE, ["rtls:7000"], "no port")):
        with pytest.raises(CirlocError, match=message):
            issue(site, tmp_path / "certs", hosts)
    assert not any(tmp_path.iterdir())
    site = tmp_path / "site.toml"
    assert CliRunner().invoke(main, ["new-site", "--out", str(site)]).exit_code == 0
    done = CliRunner().invoke(main, ["certs", str(site), "--out", str(tmp_path)])
    assert "other things in it" in done.output
    assert list(tmp_path.iterdir()) == [site]
