"""What docs/fleet.md tells an operator to do."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest

from cirloc_central.client import Client
from cirloc_deploy.hosts.certificates import issue, revoke
from cirloc_deploy.hosts.deployment import Settings, deploy
from cirloc_deploy.rehearsal.processes import LocalSite, Process
from cirloc_shared.bundle import Bundle
from cirloc_shared.site import read_site
from tests.isolated import needs_root, run_isolated
from tests.support import PATIENT
from tests.units import write_site

ROOT, RELEASE = Path(__file__).parents[2], "1aacda2"
OLD = ROOT / "tests/fixtures/release-0.1.0"


def shell(command, **options):
    return subprocess.check_output(["sh", "-ec", command], text=True, **options)


def readable(user, folder):
    """The names of the files there that the user can read."""
    find = f"setpriv --reuid={user} --regid={user} --clear-groups find {folder} -type f -readable"
    return {Path(line).name for line in shell(f"{find} 2>/dev/null || true", cwd="/").splitlines()}


def enter(folder):
    """Work there, with a systemctl that only notes its calls."""
    (systemctl := folder / "systemctl").write_text(f'#!/bin/sh\necho "$@" >>{folder}/calls\n')
    systemctl.chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    os.chdir(folder)


def install_under_a_strict_umask(folder):
    enter(folder)
    shell("umask 077; cp -r --no-preserve=mode out copy; sh copy/10.0.0.5/install.sh")
    shell("install -D /dev/null /etc/cirloc/server/bundle/stale.tflite")
    shell("umask 027; sh copy/10.0.0.5/install.sh; sh copy/edge-0/install.sh")

    given = Path("out").glob("*/etc/cirloc/**/*.*")
    public = {path.name for path in given if path.suffix != ".pem"}
    assert readable("cirloc", "/etc/cirloc") == public > {"revoked.json"}
    assert readable(65534, "/etc/cirloc") == set()
    shell("cmp /etc/cirloc/agent-r2/key.pem certs/agent-r2/key.pem")
    assert "rmem_max = 4194304" in Path("/etc/sysctl.d/10-cirloc.conf").read_text()
    units = " ".join(f"cirloc-agent-r{i}.service" for i in range(3))
    calls = ["daemon-reload", f"enable --quiet {units}", f"restart {units}"]
    assert Path("calls").read_text().splitlines()[-3:] == calls


@needs_root
@pytest.mark.skipif(not shutil.which("systemd-sysusers"), reason="needs systemd")
def test_the_units_can_read_their_files_and_other_users_cannot(tmp_path):
    site, certs = write_site(tmp_path, 3, None, ["10.0.0.5:50051"]), tmp_path / "certs"
    issue(read_site(site), certs, subscribers=["gone"])
    revoke(certs, ["subscriber:gone"])
    deploy(site, None, tmp_path / "out", Settings(certs))
    run_isolated(install_under_a_strict_umask, tmp_path)


def install_offline(folder):
    enter(folder)
    os.environ["PIP_COMPILE"] = "0"
    shell("mkdir -p opt/cirloc/by-hand; umask 027; sh out/edge-0/install.sh source/edge-wheels")
    assert "--receiver" in shell("opt/cirloc/bin/edge-agent --help")
    assert shell("find opt/cirloc/ ! -perm -o+r") == ""
    assert Path("opt/cirloc-first/by-hand").exists()

    before = sorted(Path("opt").iterdir()), Path("opt/cirloc").resolve()
    next(Path("source/edge-wheels").glob("numpy*")).unlink()
    assert subprocess.run(["sh", "out/edge-0/install.sh", "source/edge-wheels"]).returncode
    assert (sorted(Path("opt").iterdir()), Path("opt/cirloc").resolve()) == before


@needs_root
@pytest.mark.skipif(not os.environ.get("CI"), reason="needs a package index; set CI=true")
def test_pip_makes_wheels_of_the_tested_versions_which_install_with_no_network(tmp_path):
    shell(f"git clone --quiet {ROOT} source", cwd=tmp_path)
    shell(f"make -C source edge-wheels BIN={sys.prefix}/bin", cwd=tmp_path)
    site = write_site(tmp_path, 3, None, ["127.0.0.1:50051"])
    deploy(site, None, tmp_path / "out", Settings(prefix=tmp_path / "opt/cirloc"))
    run_isolated(install_offline, tmp_path)


def test_a_server_started_from_a_shell_has_files_for_a_large_site(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with LocalSite(OLD / "site.toml", tmp_path) as local:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        try:
            server = local.start_server()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        server.logged("(listening)")
        assert psutil.Process(server.popen.pid).rlimit(resource.RLIMIT_NOFILE)[0] >= min(hard, 4096)


def test_released_agents_work_with_this_server_and_a_backup_restores_it(tmp_path, monkeypatch):
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    shell(f"git archive {RELEASE} edge shared protos | tar -x -C {tmp_path}", cwd=ROOT)
    released = ":".join(str(tmp_path / role) for role in ("edge", "shared", "protos"))
    upgrade = Bundle.read(OLD / "bundle")
    kept = ("--state", tmp_path / "lib/state", "--history", tmp_path / "lib/history")
    with LocalSite(OLD / "survey-free-bundle", tmp_path) as local:
        server = local.start_server(*kept, *PATIENT)
        local.start_agent("a")
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", released)
            for name in "bcde":
                local.start_agent(name)
        to = [f"--to={name}={address}" for name, address in local.targets().items()]
        (client := Client(server.address)).upgrade(upgrade)
        words = ["cirloc", "replay", OLD / "recording.h5", "--rate", 50, "--seconds", 200, *to]
        with client.subscribe(late=True) as positions:
            replay = Process(words, tmp_path / "replay.log")
            first = next(iter(positions))
            replay.popen.terminate()
            replay.wait()
        assert set(first.receivers) & set("bcde")
        server.popen.terminate()
        assert server.wait() == 0

        shell("cp -al lib snapshot; tar -czf backup.tgz -C snapshot .", cwd=tmp_path)
        shell("rm -r lib snapshot; mkdir lib; tar -xpzf backup.tgz -C lib", cwd=tmp_path)

        (status,) = Client(local.start_server(*kept).address).status()
        assert (status.bundle_id, status.encoder_id) == (upgrade.id, upgrade.encoder_id)
    assert first.utc_ns in pd.read_parquet(tmp_path / "lib/history").time.astype("int64").values
    assert not any("Traceback" in log.read_text() for log in tmp_path.glob("*.log"))
