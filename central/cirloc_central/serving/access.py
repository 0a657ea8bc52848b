"""Who may do what, going by the name in their certificate."""

from datetime import UTC, datetime, timedelta
from typing import Any

import grpc
from cryptography import x509

from cirloc_shared.channels import TLS_FILES, Security
from cirloc_shared.status import Alarm

WARNING = timedelta(days=30)

Context = grpc.aio.ServicerContext[Any, Any]


class Access:
    """Without TLS there are no names, and whoever can reach the port may do anything."""

    def __init__(self, security: Security) -> None:
        self._secure = security.tls is not None
        self._expiry: dict[str, datetime] = {}
        if security.tls:
            for holder, name in zip(("authority", "server"), TLS_FILES, strict=False):
                self._note(holder, (security.tls / name).read_bytes())

    async def require(self, context: Context, *allowed: str) -> None:
        """End the call unless the caller is one of `allowed`: `ROLE:NAME`, or a whole `ROLE`."""
        if not self._secure:
            return
        peer = context.auth_context()
        name = b"".join(peer.get("x509_common_name", ())).decode(errors="replace")
        if name not in allowed and name.partition(":")[0] not in allowed:
            problem = f"this needs a certificate for {' or '.join(allowed)}, not for {name}"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        self._note(name, b"".join(peer["x509_pem_cert"]))

    def alarms(self) -> list[Alarm]:
        return [
            Alarm("certificate", name, f"the certificate of {name} expires on {end:%Y-%m-%d}")
            for name, end in self._expiry.items()
            if end - datetime.now(UTC) < WARNING
        ]

    def _note(self, holder: str, pem: bytes) -> None:
        self._expiry[holder] = x509.load_pem_x509_certificate(pem).not_valid_after_utc
