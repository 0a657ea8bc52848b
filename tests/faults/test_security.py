import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from cirloc_central.client import Client
from cirloc_deploy.hosts.certificates import issue
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_protos import cirloc_pb2 as pb
from cirloc_protos.cirloc_pb2_grpc import IngestStub
from cirloc_shared import channels, wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from tests.support import assert_all_located, refusal, replay, succeed
from tests.units import write_site

pytestmark = pytest.mark.faults


def test_each_identity_can_do_its_own_job_and_no_other(local, recording, tmp_path):
    tls, stranger, bundle = tmp_path / "tls", tmp_path / "stranger", Bundle.read(local.bundle)
    issue(local.site, tls, subscribers=["erp"], admins=["ops"], days=20)
    issue(local.site, stranger, subscribers=["erp"])
    (stranger / "subscriber-erp" / "ca.pem").write_bytes((tls / "server" / "ca.pem").read_bytes())
    address = local.start_server("--tls", tls / "server").address
    local.start_agent("0", "--tls", tls / "agent-1").logged("(needs a certificate for agent:0)")
    for name in local.site.names:
        local.start_agent(name, "--tls", tls / f"agent-{name}")
    subscriber = Client(address, tls=tls / "subscriber-erp")

    outcome, _ = replay(local, subscriber, recording)

    assert_all_located(local.bundle, recording, outcome)
    alarms = {(alarm.kind, alarm.subject) for alarm in subscriber.status()[0].alarms}
    assert {("certificate", "server"), ("certificate", "agent:3")} <= alarms
    assert next(Client(address, tls=tls / "admin-ops").upgrade(bundle)).new_bundle_id == bundle.id
    with pytest.raises(CirlocError, match="not for agent:1"):
        Client(address, tls=tls / "agent-1").subscribe()
    for change in (lambda: subscriber.upgrade(bundle), subscriber.rollback):
        with pytest.raises(CirlocError, match="for admin, not for subscriber:erp"):
            change()
    hello = pb.Up(hello=wire.hello(bundle.manifest, bundle.encoder_id, receiver="0"))
    with (
        channels.open_channel(address, channels.Security(tls / "subscriber-erp")) as channel,
        pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"),
    ):
        next(IngestStub(channel).Stream(iter([hello])))
    for outsider in (Client(address), Client(address, tls=stranger / "subscriber-erp")):
        with pytest.raises(CirlocError, match="no server answers"):
            outsider.status()


def test_a_revoked_key_is_shut_out_of_a_running_server(tmp_path):
    site, tls, old = write_site(tmp_path, 3, None, []), tmp_path / "tls", tmp_path / "old"
    with LocalSite(site, tmp_path) as local, ThreadPoolExecutor(1) as pool:
        issue(local.site, tls, subscribers=["erp", "mes"])
        shutil.copytree(tls, old)
        issue(local.site, tls, renew=True)  # the copies are other certificates of the same keys
        server = local.start_server("--tls", tls / "server")
        agent = local.start_agent("r0", "--tls", old / "agent-r0")
        agent.logged("(connected to)")
        erp, mes = (Client(server.address, tls=old / f"subscriber-{n}") for n in ("erp", "mes"))
        with erp.subscribe() as positions:
            reading = pool.submit(list, positions)

            revoked = ("--revoke", "agent:r0", "--revoke", "subscriber-erp")
            succeed("cirloc", "certs", site, "--out", tls, *revoked)

            assert "subscriber:erp has been revoked" in str(reading.exception(30))
        agent.logged("(agent:r0 has been revoked)")
        wait_until(lambda: mes.status()[0].receivers[0].state == "offline", 30, "the agent to go")
        local.start_agent("r0", "--tls", tls / "agent-r0").logged("(connected to)")
        (tls / "server/revoked.json").write_text("{")
        server.logged("(cannot read new revocations)")
        with pytest.raises(CirlocError, match="revoked"):
            erp.status()
    assert "Traceback" not in server.log.read_text()
    assert "revoked.json" in refusal("central-server", site, "--listen", 0, "--tls", tls / "server")
