import subprocess
import sys

LOAD_ALL = """
import sys, cirloc_central.cli, cirloc_deploy.cli, cirloc_deploy.splitting.split_cli
import cirloc_edge.cli
cirloc_deploy.cli.main(["--help"], standalone_mode=False)
print(sorted({"numpy", "grpc", "h5py", "keras", "pyarrow"} & set(sys.modules)))
"""


def test_help_loads_nothing_slow():
    result = subprocess.run([sys.executable, "-c", LOAD_ALL], capture_output=True, text=True)
    assert result.stdout.endswith("[]\n"), result.stdout + result.stderr
