"""Installs as users make them. They need a package index, so only CI makes them."""

import os
import subprocess
from pathlib import Path

import pytest

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.processes import wait_until
from cirloc_shared.address import Address
from tests.support import PATIENT, free_port, replay, succeed

pytestmark = pytest.mark.skipif(not os.environ.get("CI"), reason="set CI=true to run them")
ROOT = Path(__file__).parents[2]
LOWEST = ("click==8.2.1", "grpcio==1.76.0", "protobuf==6.31.1", "numpy==1.26.0")
AS_ON_ARM = """
import sys
from cirloc_edge.encoder import Encoder
from cirloc_shared.bundle import Bundle
Encoder(Bundle.read(sys.argv[1]), "0")  # runs the test vectors
print(sys.modules["tflite_runtime"].__version__)
"""


def install(folder, *requirements, python="3.11"):
    succeed("uv", "venv", "--python", python, folder)
    succeed("uv", "pip", "install", "--python", folder, *requirements, cwd=folder)
    return folder / "bin", succeed("uv", "pip", "freeze", "--python", folder)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    subprocess.run(["git", "clone", "--quiet", ROOT, out / "source"], check=True)
    succeed("uv", "build", "--wheel", "--out-dir", out, out / "source")
    return next(out.glob("*.whl"))


def test_an_agent_and_a_server_run_without_tensorflow(wheel, local, recording, tmp_path):
    edge, on_edge = install(tmp_path / "edge", wheel, *LOWEST, "ai-edge-litert==2.1.0")
    central, on_central = install(
        tmp_path / "central",
        f"cirloc[central] @ git+{ROOT.as_uri()}",
        "-c",
        ROOT / "constraints.txt",
    )
    assert "tensorflow" not in on_edge + on_central
    assert "h5py" not in on_edge
    client, port = Client(address := f"127.0.0.1:{free_port()}"), free_port()
    commands = [
        [central / "central-server", local.bundle, "--listen", address, "--map", 0, *PATIENT],
        [
            edge / "edge-agent",
            local.bundle,
            "--receiver",
            0,
            "--listen",
            port,
            "--central",
            address,
        ],
    ]
    running = [subprocess.Popen(list(map(str, words)), cwd=tmp_path) for words in commands]
    try:
        for name in local.site.names[1:]:
            local.start_agent(name, "--central", address)
        targets = local.targets() | {"0": Address("127.0.0.1", port)}
        wait_until(lambda: client.status()[0].receivers[0].agent, 30, "the installed agent")
        local.targets = lambda: targets
        outcome, _ = replay(local, client, recording)
    finally:
        for process in running:
            process.terminate()
    assert [process.wait(10) for process in running] == [0, 0]
    assert outcome.positions.used[:, 0].mean() > 0.9
    # The solver's weights are part of the package, and the edge says what it lacks.
    subprocess.run(
        [central / "cirloc", "survey-free", recording, "--out", "b"], cwd=tmp_path, check=True
    )
    lacking = subprocess.run(
        [edge / "central-server", local.bundle], capture_output=True, text=True
    )
    assert "'central' extra" in lacking.stderr


def test_an_encoder_runs_under_the_interpreter_of_32_bit_arm(wheel, bundle, tmp_path):
    folder, _ = install(tmp_path / "arm", "--no-deps", wheel, "tflite-runtime==2.14.0", "numpy<2")
    result = subprocess.run(
        [folder / "python", "-c", AS_ON_ARM, bundle], capture_output=True, text=True
    )
    assert result.stdout == "2.14.0\n", result.stderr


def test_every_package_has_a_wheel_for_windows(wheel):
    options = ("--python-platform", "windows", "--only-binary", ":all:", "-c", "constraints.txt")
    wanted = f"cirloc[central] @ {wheel.as_uri()}"
    assert "grpcio==" in succeed("uv", "pip", "compile", "-", *options, input=wanted, cwd=ROOT)
