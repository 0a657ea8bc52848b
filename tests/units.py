"""Runs what `cirloc deploy` wrote, in place of systemd."""

import re
import shlex


def command_of(root, unit):
    """A unit's command and environment, with its paths moved below the host's folder `root`."""
    text = (root / "etc/systemd/system" / unit).read_text().replace("\\\n", " ")
    own = root / "etc/cirloc" / unit.removeprefix("cirloc-").removesuffix(".service")
    line = re.search(r"^ExecStart=(.*)", text, re.MULTILINE)[1]
    line = re.sub(r"(?<=[ =])/(etc|var/lib)/cirloc", lambda found: f"{root}{found[0]}", line)
    line = line.replace("${CREDENTIALS_DIRECTORY}", str(own)).replace("%%", "%").replace("$$", "$")
    return shlex.split(line), {"CREDENTIALS_DIRECTORY": str(own)}
