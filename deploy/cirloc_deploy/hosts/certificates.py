"""A site's certificate authority, and a folder of TLS files for each identity."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from cirloc_central.serving.revoked import REVOKED, Revoked, key_id, read_revoked
from cirloc_shared import schema
from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic
from cirloc_shared.hosts import ip, is_host
from cirloc_shared.site import Site

AUTHORITY, SERVER, PROXY = "authority", "server", "proxy"
AUTHORITY_DAYS = 20 * 365
RENEW_WITHIN = timedelta(days=90)
MAX_NAME_BYTES = 64
LOOPBACK = ("localhost", "127.0.0.1", "::1")
VALID_FROM = datetime(1970, 1, 2, tzinfo=UTC)
"""A board with no battery boots with its clock decades behind, and must still connect."""

_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class Issued:
    folder: Path
    action: str  # "made", "renewed" or "kept"
    expires: datetime


def file_name(name: str) -> str:
    """`name` as it may stand in a path or a systemd unit's name; different names stay different."""
    plain = re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", name)
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def folder_name(identity: str) -> str:
    role, _, name = identity.partition(":")
    return f"{role}-{file_name(name)}" if name else role


def issue(
    site: Site,
    out: Path,
    hosts: Sequence[str] = (),
    subscribers: Sequence[str] = (),
    admins: Sequence[str] = (),
    days: int = 730,
    renew: bool = False,
) -> list[Issued]:
    """Make what `out` lacks, and renew what expires soon, or with `renew` everything.

    Only a revoked key changes, so old and renewed certificates accept each other, and hosts
    can be given theirs one at a time. Identities and server names from earlier runs are kept.
    """
    addresses = [server.address for server in site.servers] + [site.proxy] * bool(site.proxy)
    hosts = [*LOOPBACK, *hosts, *(Address.parse(str(each)).host for each in addresses)]
    for host in hosts:
        if not is_host(host):
            raise CirlocError(f"{host!r} is not a host name or an IP address; give it with no port")
    identities = [SERVER] + [PROXY] * bool(site.proxy)
    for role, names in (("agent", site.names), ("subscriber", subscribers), ("admin", admins)):
        for name in names:
            room = MAX_NAME_BYTES - len(role) - 1
            if not (0 < len(name.encode()) <= room and name.isprintable()):
                raise CirlocError(
                    f"the {role}'s name {name!r} must be 1 to {room} printable bytes, "
                    "to fit a certificate"
                )
            identities.append(f"{role}:{name}")
    authority = out / AUTHORITY
    if out.exists() and not authority.is_dir() and (out.is_file() or any(out.iterdir())):
        raise CirlocError(f"{out} has other things in it, and no {AUTHORITY}/; choose another name")
    if (authority / "cert.pem").exists() or any(out.glob("*/ca.pem")):
        ca_key = _key(authority, create=False)
    else:
        out.mkdir(0o700, parents=True, exist_ok=True)
        ca_key = _key(authority, create=True)
    _keep_revoked(out, {})
    earlier = [read_certificate(path) for path in sorted(out.glob("*/cert.pem"))]
    known = {_common_name(each): each for each in earlier if each.subject != each.issuer}
    now = datetime.now(UTC)

    ca = next((each for each in earlier if each.subject == each.issuer), None)
    action = "kept"
    if ca is None or ca.not_valid_after_utc < now + timedelta(days):
        action, ca = "renewed" if ca else "made", _sign_authority(ca_key, now)
        _write(authority / "cert.pem", ca.public_bytes(_PEM))
    results = [Issued(authority, action, ca.not_valid_after_utc)]
    for identity in dict.fromkeys([*identities, *known]):
        folder, old = out / folder_name(identity), known.get(identity)
        had = set(server_names(old)) if old else set()
        names = sorted(had | {str(ip(h) or h) for h in hosts}) if identity == SERVER else []
        key = _key(folder, create=True)
        fits = old and old.public_key() == key.public_key() and had == set(names)
        if old and fits and not renew and old.not_valid_after_utc > now + RENEW_WITHIN:
            action, certificate = "kept", old
        else:
            action = "renewed" if old else "made"
            certificate = _sign(identity, key, names, now + timedelta(days), ca, ca_key)
        _write(folder / "ca.pem", ca.public_bytes(_PEM))
        _write(folder / "cert.pem", certificate.public_bytes(_PEM))
        results.append(Issued(folder, action, certificate.not_valid_after_utc))
    return results


def revoke(out: Path, names: Sequence[str]) -> list[str]:
    """Put these identities' keys on the list, delete their folders, and return the identities.

    A name is an identity, or its folder's name.
    """
    keys = {}
    for name in names:
        folder = out / file_name(folder_name(name) if ":" in name else Path(name).name)
        if not (folder / "cert.pem").is_file():
            raise CirlocError(f"{out} has no certificate {name!r}; give one such as subscriber:mes")
        certificate = read_certificate(folder / "cert.pem")
        if folder.name in (AUTHORITY, SERVER):
            raise CirlocError(
                f"the {folder.name}'s key cannot be revoked, since clients hold no list; "
                "make a new authority in a new folder, and deploy it everywhere"
            )
        keys[key_id(certificate)] = _common_name(certificate)
    _keep_revoked(out, keys)
    return list(keys.values())


def _keep_revoked(out: Path, more: dict[str, str]) -> None:
    """The list is written first, so that the next run finishes what an interrupted one began."""
    if keys := read_revoked(out / AUTHORITY) | more:
        for holder in (AUTHORITY, SERVER):
            _write(out / holder / REVOKED, schema.to_json(Revoked(keys)).encode())
    for folder in {out / folder_name(identity) for identity in keys.values()}:
        if (folder / "cert.pem").exists() and key_id(read_certificate(folder / "cert.pem")) in keys:
            shutil.rmtree(folder)


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError as error:
        raise CirlocError(f"{path} is not a PEM certificate; delete it to get a new one") from error


def server_names(certificate: x509.Certificate) -> list[str]:
    lists = (each.value for each in certificate.extensions)
    return [str(n.value) for v in lists if isinstance(v, x509.SubjectAlternativeName) for n in v]


def _common_name(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return "".join(str(name.value) for name in names)


def _key(folder: Path, create: bool) -> ec.EllipticCurvePrivateKey:
    path = folder / "key.pem"
    if not path.exists():
        if not create:
            raise CirlocError(f"{path} is missing; without it, nothing can be signed or renewed")
        folder.mkdir(0o700, exist_ok=True)
        form = (_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        _write(path, ec.generate_private_key(ec.SECP256R1()).private_bytes(*form), 0o600)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise CirlocError(f"{path} is not a key that `cirloc certs` made")
    return key


def _write(path: Path, content: bytes, mode: int = 0o644) -> None:
    if not (path.exists() and path.read_bytes() == content):
        with atomic(path, force=True) as draft:
            draft.write_bytes(content)
            draft.chmod(mode)


def _draft(name: str, key: ec.EllipticCurvePrivateKey, end: datetime) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=VALID_FROM,
        not_valid_after=end,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _sign_authority(key: ec.EllipticCurvePrivateKey, now: datetime) -> x509.Certificate:
    name = f"cirloc {x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest.hex()[:12]}"
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    return (
        _draft(name, key, now + timedelta(AUTHORITY_DAYS))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(key, hashes.SHA256())
    )


def _sign(
    identity: str,
    key: ec.EllipticCurvePrivateKey,
    hosts: list[str],
    end: datetime,
    ca: x509.Certificate,
    ca_key: ec.EllipticCurvePrivateKey,
) -> x509.Certificate:
    # An agent's certificate must never pass for the server's.
    usage = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    draft = (
        _draft(identity, key, end)
        .issuer_name(ca.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        .add_extension(signer, critical=False)
    )
    if hosts:
        names = [x509.IPAddress(a) if (a := ip(host)) else x509.DNSName(host) for host in hosts]
        draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return draft.sign(ca_key, hashes.SHA256())
