"""The list of revoked keys, which `cirloc certs` writes beside the server's certificate."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from cryptography import x509

from cirloc_shared import schema

REVOKED = "revoked.json"


@dataclass(frozen=True, slots=True)
class Revoked:
    """It names keys and not serial numbers, since a key's certificate may have been renewed."""

    FORMAT: ClassVar[int] = 1

    keys: dict[str, str]  # their holders, by `key_id`
    format: int = FORMAT


def read_revoked(folder: Path) -> dict[str, str]:
    """The folder of an earlier release has no list."""
    return schema.read(Revoked, path, "json").keys if (path := folder / REVOKED).exists() else {}


def key_id(certificate: x509.Certificate) -> str:
    return x509.SubjectKeyIdentifier.from_public_key(certificate.public_key()).digest.hex()
