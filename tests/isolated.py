"""A host of a test's own: its network, its /etc and its processes all end with the test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for namespaces")
# getent ignores IPv4 on a host that has no address but 127.0.0.1.
_SET_UP = """
umask 022
ip link set lo up
ip address add 192.0.2.1/32 dev lo
mount -t tmpfs tmpfs "$LAYER"
mkdir "$LAYER/etc" "$LAYER/work"
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$LAYER/etc,workdir=$LAYER/work" /etc
rm -f /etc/resolv.conf /etc/hosts
echo "nameserver 127.0.0.1" >/etc/resolv.conf
echo "127.0.0.1 localhost" >/etc/hosts
exec "$@"
"""


def run_isolated(function, folder):
    """Call `function(folder)` in new namespaces."""
    (layer := folder / "layer").mkdir()
    path, name = function.__code__.co_filename, function.__name__
    call = (
        f"import pathlib, runpy; runpy.run_path({path!r})[{name!r}](pathlib.Path({str(folder)!r}))"
    )
    unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
    subprocess.run(
        [*unshare, "sh", "-ec", _SET_UP, "sh", sys.executable, "-c", call],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"LAYER": str(layer)},
        check=True,
    )
