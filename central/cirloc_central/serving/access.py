"""Who may do what, going by the name in their certificate."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import grpc
from cryptography import x509

from cirloc_central.serving.revoked import REVOKED, key_id, read_revoked
from cirloc_shared.channels import TLS_FILES, Security
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import Alarm

log = logging.getLogger(__name__)

WARNING = timedelta(days=30)
REREAD_S = 1.0

Context = grpc.aio.ServicerContext[Any, Any]


class Access:
    """Without TLS there are no names, and whoever can reach the port may do anything."""

    def __init__(self, security: Security) -> None:
        self._folder = security.tls
        self._expiry: dict[str, datetime] = {}
        self._revoked: dict[str, str] = {}  # their holders, by key
        self._unreadable = ""  # what is wrong with their list
        self._calls: dict[asyncio.Task[Any], tuple[str, Context]] = {}  # under way, and their key
        if self._folder:
            for holder, name in zip(("authority", "server"), TLS_FILES, strict=False):
                certificate = x509.load_pem_x509_certificate((self._folder / name).read_bytes())
                self._expiry[holder] = certificate.not_valid_after_utc
            self._revoke(read_revoked(self._folder))

    async def require(self, context: Context, *allowed: str) -> None:
        """End the call unless the caller is one of `allowed`: `ROLE:NAME`, or a whole `ROLE`."""
        if not self._folder:
            return
        peer = context.auth_context()
        name = b"".join(peer.get("x509_common_name", ())).decode(errors="replace")
        if name not in allowed and name.partition(":")[0] not in allowed:
            problem = f"this needs a certificate for {' or '.join(allowed)}, not for {name}"
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        certificate = x509.load_pem_x509_certificate(b"".join(peer["x509_pem_cert"]))
        if (key := key_id(certificate)) in self._revoked:
            await self._refuse(context, key)
        self._expiry[name] = certificate.not_valid_after_utc
        if (call := asyncio.current_task()) and call not in self._calls:
            self._calls[call] = key, context
            call.add_done_callback(self._calls.pop)

    async def follow_revocations(self) -> None:
        while True:
            await asyncio.sleep(REREAD_S)
            try:
                if self._folder:
                    self._revoke(await asyncio.to_thread(read_revoked, self._folder))
                self._unreadable = ""
            except (CirlocError, OSError) as error:
                self._unreadable = str(error)
            await self._end_revoked_calls()

    def alarms(self) -> Iterator[Alarm]:
        for name, end in self._expiry.items():
            if end - datetime.now(UTC) < WARNING:
                message = f"the certificate of {name} expires on {end:%Y-%m-%d}"
                yield Alarm("certificate", name, message)
        if self._unreadable:
            yield Alarm("certificate", REVOKED, f"cannot read new revocations: {self._unreadable}")

    def _revoke(self, keys: dict[str, str]) -> None:
        """A key stays revoked, also if the list goes away."""
        for key in keys.keys() - self._revoked.keys():
            log.info("a key of %s is revoked", keys[key])
            self._revoked[key] = keys[key]
            self._expiry.pop(keys[key], None)

    async def _end_revoked_calls(self) -> None:
        for call, (key, context) in list(self._calls.items()):
            if key in self._revoked and call.cancel():
                # The data has stopped. Do not wait long to tell a caller that does not read.
                with suppress(grpc.aio.BaseError, TimeoutError):
                    await asyncio.wait_for(self._refuse(context, key), 0.1)

    async def _refuse(self, context: Context, key: str) -> None:
        problem = f"this certificate of {self._revoked[key]} has been revoked"
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
