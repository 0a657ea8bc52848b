"""What an install asks for, and what the client needs, on hosts that the tests cannot run on."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
AS_ON_WINDOWS = """
import sys
lacking = "fcntl termios grp pwd resource uvloop numba pyarrow h5py cryptography aiohttp"
sys.modules.update(dict.fromkeys(lacking.split()))
import cirloc_central.client, cirloc_deploy.watch
import cirloc_deploy.commands.status, cirloc_deploy.commands.watch
"""


@pytest.mark.parametrize(
    ("machine", "bits", "interpreter"),
    [
        ("armv7l", 32, "tflite-runtime"),
        ("armv8l", 32, "tflite-runtime"),
        ("aarch64", 32, "tflite-runtime"),
        ("aarch64", 64, "ai-edge-litert"),
        ("x86_64", 64, "ai-edge-litert"),
    ],
)
def test_each_host_asks_for_its_interpreter_and_a_numpy_that_fits(
    machine, bits, interpreter, monkeypatch
):
    given, host = {}, {"platform_machine": machine, "python_version": "3.11"}
    with monkeypatch.context() as patch:
        patch.chdir(ROOT)
        patch.setattr("sys.maxsize", 2 ** (bits - 1) - 1)
        patch.setattr("platform.machine", lambda: machine)
        patch.setitem(sys.modules, "setuptools", SimpleNamespace(setup=given.update))
        runpy.run_path("setup.py")

    def wanted(lines):
        listed = (Requirement(line) for line in lines if not line.startswith("#"))
        return [each for each in listed if not each.marker or each.marker.evaluate(host)]

    needs = wanted(given["install_requires"])
    assert {each.name for each in needs} & {"tflite-runtime", "ai-edge-litert"} == {interpreter}
    pins = wanted((ROOT / "constraints.txt").read_text().splitlines())
    takes_numpy_1 = all("1.26.4" in each.specifier for each in needs + pins if each.name == "numpy")
    takes_numpy_2 = all("2.0" in each.specifier for each in needs if each.name == "numpy")
    assert takes_numpy_2 if bits == 64 else takes_numpy_1 and not takes_numpy_2


def test_the_client_needs_no_module_of_unix_or_of_the_server():
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
