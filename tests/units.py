"""Runs what `cirloc deploy` wrote, in place of systemd."""

import re
import shlex
import socket
from contextlib import ExitStack

import numpy as np


def command_of(root, unit):
    """A unit's command and environment, with its paths moved below the host's folder `root`."""
    text = (root / "etc/systemd/system" / unit).read_text().replace("\\\n", " ")
    own = root / "etc/cirloc" / unit.removeprefix("cirloc-").removesuffix(".service")
    line = re.search(r"^ExecStart=(.*)", text, re.MULTILINE)[1]
    line = re.sub(r"(?<=[ =])/(etc|var/lib)/cirloc", lambda found: f"{root}{found[0]}", line)
    line = line.replace("${CREDENTIALS_DIRECTORY}", str(own)).replace("%%", "%").replace("$$", "$")
    return shlex.split(line), {"CREDENTIALS_DIRECTORY": str(own)}


def free_ports(count):
    """Consecutive, and below those that the kernel hands out by itself."""
    for first in np.random.default_rng().integers(20_000, 32_000, 50).tolist():
        try:
            with ExitStack() as stack:
                for port in range(first, first + count):
                    stack.enter_context(socket.create_server(("127.0.0.1", port)))
                    stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(
                        ("127.0.0.1", port)
                    )
            return [f"127.0.0.1:{port}" for port in range(first, first + count)]
        except OSError:
            continue
    raise AssertionError("no free ports")


def write_site(folder, receivers, proxy, servers):
    """A site file with four receivers to a host."""
    text = f'proxy = "{proxy}"\n' if proxy else ""
    text += "[radio]\nsample_rate_hz = 1e8\ntick_rate_hz = 1e8\ntaps = 60\n"
    for i in range(receivers):
        text += f'[[receivers]]\nname = "r{i}"\nposition = [{i % 32 * 10}, {i // 32 * 10}, 5]\n'
        text += f'listen = "127.0.0.1:{5600 + i % 4}"\nhost = "edge-{i // 4}"\n'
    text += "".join(f'[[servers]]\naddress = "{address}"\n' for address in servers)
    (path := folder / "site.toml").write_text(text)
    return path
