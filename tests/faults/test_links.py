"""Names that come late or move, and slow links."""

import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from cirloc_central.client import Client
from cirloc_deploy.hosts.deployment import Settings, deploy
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_shared import lasting_channel
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle, sha256
from cirloc_shared.channels import Security
from tests.faults.proxy import Proxy
from tests.isolated import needs_root, run_isolated
from tests.units import command_of, write_site

pytestmark = pytest.mark.faults
RELEASED = Path(__file__).parents[1] / "fixtures/release-0.1.0"


def test_an_upgrade_crosses_a_link_of_2_mbit_s(tmp_path):
    old, ballast = Bundle.read(RELEASED / "bundle"), bytes(600_000)
    hashes = old.manifest.sha256 | {"ballast.tflite": sha256(ballast)}
    new = Bundle(replace(old.manifest, sha256=hashes), old.files | {"ballast.tflite": ballast})
    with (
        LocalSite(RELEASED / "bundle", tmp_path) as local,
        closing(Proxy(local.start_server().address, bytes_per_s=250_000)) as link,
    ):
        (change,) = Client(link.address).upgrade(new)
    assert change.new_bundle_id == new.id


def serve(host):
    """A gRPC server that says where it is."""
    server = grpc.server(ThreadPoolExecutor(1))
    handlers = {"Where": grpc.unary_unary_rpc_method_handler(lambda *_: host.encode())}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    server.add_insecure_port(f"{host}:7000")
    server.start()
    return server


def reaches(call, host):
    with suppress(grpc.RpcError):
        return call(b"", timeout=5) == host.encode()
    return False


def answer_look_ups(port, book):
    """A name server for which every name has `book["address"]`, or none exists."""
    while True:
        query, asker = port.recvfrom(512)
        end = query.index(0, 12) + 5
        address, record = book["address"], b""
        if address and query[end - 4 : end - 2] == b"\0\1":
            record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address)
        header = bytes([0x81, 0x80 if address else 0x83, 0, 1, 0, bool(record), 0, 0, 0, 0])
        port.sendto(query[:2] + header + query[12:end] + record, asker)


def follow_with_a_channel(_):
    lasting_channel.LOOK_UP_S, book = 0.2, {"address": None}
    (port := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 53))
    threading.Thread(target=answer_look_ups, args=(port, book), daemon=True).start()
    address, security = Address("rtls.example", 7000), Security(insecure=True)
    channel = lasting_channel.LastingChannel(
        address, security, lambda opened: opened.unary_unary("/test/Where")
    )

    def arrives_at(host):
        wait_until(lambda: reaches(channel.stub(), host), 20, host)

    server = serve("127.0.0.2")
    assert not reaches(channel.stub(), "127.0.0.2")
    book["address"] = "127.0.0.2"
    arrives_at("127.0.0.2")
    server.stop(0).wait()
    server, book["address"] = serve("127.0.0.3"), "127.0.0.3"
    arrives_at("127.0.0.3")  # gRPC alone would not look again for 30 s


@needs_root
def test_a_channel_follows_a_name_that_comes_late_and_moves(tmp_path):
    run_isolated(follow_with_a_channel, tmp_path)


def follow_with_the_proxy(folder):
    hosts = Path("/etc/hosts")
    hosts.write_text("127.0.0.3 second\n")
    servers = [serve("127.0.0.2"), serve("127.0.0.3")]
    words, variables = command_of(folder / "out/127.0.0.1", "cirloc-proxy.service")

    def arrives_at(host):
        def attempt():
            with grpc.insecure_channel("127.0.0.1:6000", [("grpc.enable_http_proxy", 0)]) as shard:
                return reaches(shard.unary_unary("/test/Where"), host)

        wait_until(attempt, 30, host)

    proxy = subprocess.Popen(words, env=os.environ | variables)
    arrives_at("127.0.0.3")  # the backup
    hosts.write_text("127.0.0.2 first\n127.0.0.3 second\n")
    proxy.wait(30)
    subprocess.Popen(words, env=os.environ | variables)  # as systemd does
    arrives_at("127.0.0.2")
    for server in servers:
        server.stop(0)


@needs_root
@pytest.mark.skipif(not Path("/usr/sbin/haproxy").exists(), reason="needs haproxy")
def test_the_proxy_recovers_from_a_name_that_did_not_resolve_at_its_start(tmp_path):
    site = write_site(tmp_path, 3, "127.0.0.1:6000", ["first:7000", "second:7000"])
    deploy(site, None, tmp_path / "out", Settings(insecure=True))
    run_isolated(follow_with_the_proxy, tmp_path)
