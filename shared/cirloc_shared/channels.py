"""Builds every gRPC channel and server, so that the two sides' settings stand together."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError

MAX_MESSAGE_BYTES = 64 << 20
"""Room for a whole bundle. Batches have their own, far smaller cap."""
RECONNECT_S = 0.1
MOST_FILES = 10_000
TLS_FILES = ("ca.pem", "cert.pem", "key.pem")

_BOTH = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Probing the bandwidth costs a ping for most of our small messages.
    ("grpc.http2.bdp_probe", 0),
]
_LIVE = [
    # A frozen or cut-off peer is noticed within 2.5 s, even on an idle stream.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 1500),
    ("grpc.http2.ping_timeout_ms", 1500),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    # Despite its name, this is how long a client's attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 1000),
]
# On a slow link, a ping would wait behind a large message. So this end sends none ...
_PATIENT = [
    # ... and confirms what it reads so often that the server has no need to.
    ("grpc.http2.lookahead_bytes", 1 << 16),
    ("grpc.min_reconnect_backoff_ms", 3000),
]
_CLIENT = [
    # The default backoff grows to minutes, long after the server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    # Otherwise a name server that does not answer holds an attempt up for two minutes.
    ("grpc.dns_ares_query_timeout", 10_000),
    # Shards behind one address must not share a connection, and no web proxy sees our data.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    # The uplink resends by itself; gRPC would keep a second copy of each message to do so.
    ("grpc.enable_retries", 0),
]
_SERVER = [
    # Otherwise a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # Otherwise the clients' pings would end an idle stream with `too_many_pings`.
    ("grpc.http2.max_ping_strikes", 0),
]


@dataclass(frozen=True, slots=True)
class Security:
    """Mutual TLS from an identity's folder, or leave to do without it off loopback."""

    tls: Path | None = None
    insecure: bool = False

    def pems(self, address: Address) -> list[bytes] | None:
        """The contents of TLS_FILES; None where talking in the clear is allowed."""
        if self.tls is None:
            if address.is_loopback or self.insecure:
                return None
            raise CirlocError(
                f"{address} is not a loopback address, so it needs mutual TLS: make certificates "
                "with `cirloc certs` and give --tls, or opt out with --insecure"
            )
        authority, certificate, key = paths = [self.tls / name for name in TLS_FILES]
        try:
            ssl.create_default_context(cafile=authority).load_cert_chain(certificate, key, "")
        except OSError as error:
            raise CirlocError(
                f"{self.tls} does not hold a matching {', '.join(TLS_FILES)} ({error})"
            ) from error
        return [path.read_bytes() for path in paths]


def open_channel(
    address: Address, security: Security, api: Any = grpc, patient: bool = False
) -> Any:
    """A channel of `api`, which is `grpc` or `grpc.aio`.

    A `patient` one carries large messages over slow links. Its calls need a deadline.
    """
    target, options = f"dns:///{address}", _BOTH + _CLIENT + (_PATIENT if patient else _LIVE)
    if pems := security.pems(address):
        authority, certificate, key = pems
        credentials = grpc.ssl_channel_credentials(authority, key, certificate)
        return api.secure_channel(target, credentials, options)
    return api.insecure_channel(target, options)


def allow_many_connections() -> None:
    """A shell lets a process have 1,024 files, which is too few for a large site's streams."""
    import resource  # not on Windows, where only the client runs

    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, min(most, MOST_FILES)), most))


def open_server(address: Address, security: Security) -> tuple[grpc.aio.Server, Address]:
    """An asyncio server, whose streams need no thread each, and the address that it got."""
    pems = security.pems(address)
    allow_many_connections()
    server = grpc.aio.server(options=_BOTH + _LIVE + _SERVER)
    # Given a name, gRPC would be content with any one of its addresses that is free.
    target = str(Address(*address.resolve()[1]))
    try:
        if pems:
            authority, certificate, key = pems
            credentials = grpc.ssl_server_credentials([(key, certificate)], authority, True)
            port = server.add_secure_port(target, credentials)
        else:
            port = server.add_insecure_port(target)
    except RuntimeError as error:
        raise CirlocError(
            f"cannot listen on {address}: the port is in use, or the address is not this host's"
        ) from error
    return server, Address(address.host, port)
