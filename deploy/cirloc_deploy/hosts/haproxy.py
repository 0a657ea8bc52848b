"""The HAProxy configuration that sends each shard to its server, or to the next one."""

from collections.abc import Sequence

from cirloc_central.serving.subscribers import MAX_SUBSCRIBERS
from cirloc_shared.address import Address
from cirloc_shared.hosts import ip

_HEAD = """\
# Written by `cirloc deploy`. TLS passes through, so it stays mutual from agent to server.
global
    maxconn {connections}
    # After a reload, the old process would keep its streams, and split a shard, for ever.
    hard-stop-after 1s

defaults
    mode tcp
    timeout connect 1s
    # gRPC pings every second, so only a dead stream is ever this quiet.
    timeout client 30s
    timeout server 30s
    retries 0
    # All of a shard's streams must end at one server, so each change of server closes them all.
    default-server check inter 250ms fall 3 rise 2 on-marked-down shutdown-sessions
    # The kernel still accepts connections for a frozen server, so the check awaits an answer.
"""
_TLS_CHECK = """\
    default-server check-ssl check-alpn h2 verify required
    default-server ca-file "${CREDENTIALS_DIRECTORY}/ca.pem"
    default-server crt "${CREDENTIALS_DIRECTORY}/identity.pem"
"""
_PLAIN_CHECK = """\
    option tcp-check
    tcp-check expect rbinary ^......04 min-recv 4
"""


def host_names(servers: Sequence[Address]) -> list[str]:
    """Those that `follow-names.sh` must look up."""
    return [server.host for server in servers if not (ip(server.host) or server.is_loopback)]


def configuration(first: Address, servers: Sequence[Address], receivers: int, tls: bool) -> str:
    """Shard i listens at the port of `first` plus i."""
    # Twice what is needed, since a stream that was cut off lingers beside its successor.
    connections = 2 * (receivers + MAX_SUBSCRIBERS) * len(servers)
    text = _HEAD.format(connections=connections) + (_TLS_CHECK if tls else _PLAIN_CHECK)
    names = host_names(servers)
    targets = [
        f'{each} init-addr "$ADDRESS_{names.index(each.host)}"' if each.host in names else each
        for each in servers
    ]
    for shard, primary in enumerate(targets):
        text += (
            f"\nlisten shard-{shard}\n"
            f"    bind {Address(first.host, first.port + shard)}\n"
            f"    server primary {primary} on-marked-up shutdown-backup-sessions\n"
            f"    server backup {targets[(shard + 1) % len(targets)]} backup\n"
        )
    return text
