"""Run as a module with `COMMAND ...`, this runs the command until standard input ends.

A parent that holds the other end of that pipe leaves no process behind, even if it is killed.
"""

import importlib
import os
import signal
import sys
import threading

COMMANDS = {
    "cirloc": "cirloc_deploy.cli",
    "split-model": "cirloc_deploy.splitting.split_cli",
    "edge-agent": "cirloc_edge.cli",
    "central-server": "cirloc_central.cli",
}


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    importlib.import_module(COMMANDS[sys.argv[1]]).main(sys.argv[2:], prog_name=sys.argv[1])
