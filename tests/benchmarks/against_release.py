"""`python -m tests.benchmarks.against_release VENV`: this code beside an earlier release.

VENV is a virtual environment in which that release is installed, with its `dev` extra.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

from cirloc_deploy.rehearsal import demo, processes
from cirloc_deploy.rehearsal.bench.site import measure_site
from cirloc_shared.recording import Recording


def commands_of(venv):
    """Within this, servers and agents are those of that environment."""

    def spawn(words, out):
        command = [venv / "bin" / words[0], *map(str, words[1:])]
        return subprocess.Popen(command, stdout=out, stderr=out)

    return patch.object(processes, "_spawn", spawn)


def whole_site(venv, folder, seconds=20):
    with (
        commands_of(venv),
        tempfile.TemporaryDirectory() as scratch,
        processes.LocalSite(folder / "bundle", Path(scratch)) as local,
        Recording(folder / "hall.h5", local.site) as recording,
    ):
        return asdict(measure_site(local, recording, 144, seconds))


def main(earlier, folder):
    with commands_of(earlier):
        processes.run("cirloc", "simulate", "--bursts", 12_000, "--out", folder / "hall.h5")
        demo.quick_bundle(folder / "hall.h5", "long-slices", folder)
    columns = []
    for venv in (earlier, Path(sys.prefix)):
        own = json.loads(subprocess.check_output([venv / "bin" / "cirloc", "bench", "--json"]))
        site = whole_site(venv, folder)
        print(own, site, flush=True)
        columns.append(own | {f"{key}, the release's bundle": site[key] for key in site})
    for key, now in columns[1].items():
        before = columns[0].get(key)
        print(f"{key:42} {before!s:>12.12} {now!s:>12.12}", f"{now / before:.2f}" if before else "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
