"""Makes each stage of the default model on a plant's recordings, and prints its row of the docs.

    python -m tests.benchmarks.plant PLANT_FOLDER OUT [ROW...]

Models that OUT already holds are scored again, and not trained again.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import h5py

from tests.benchmarks.accuracy import run

FIRST_DAY_S = 10
# For each row: the command that makes it, and the recording on which it is scored.
ROWS = {
    "first-day": ("survey-free {out}/first-day.h5", "walks"),
    "traffic": ("train {data}/traffic.h5", "walks"),
    "survey": ("train {data}/survey.h5", "walks"),
    "part": ("train {data}/survey.h5 --holdout 5-12", "walks"),
    "other-part": ("train {data}/survey.h5 --holdout 0-7 --from {out}/part-model", "walks"),
    "both": ("train {data}/survey.h5 {data}/traffic.h5", "walks"),
    "later": ("train {data}/later-traffic.h5 --from {out}/both-model", "later-walks"),
}


def copy_start(source, target, seconds):
    """Copy an HDF5 group of a recording, with only the bursts of its first `seconds`."""
    target.attrs.update(source.attrs)
    early = source["time_s"][:] < source["time_s"][0] + seconds
    for name, item in source.items():
        if isinstance(item, h5py.Group):
            copy_start(item, target.create_group(name), seconds)
        else:
            target[name] = item[:][early] if len(item) == len(early) else item[:]


def timed(*words):
    """Run `cirloc`, and return its cost as text."""
    started = time.monotonic()
    process = subprocess.Popen([Path(sys.executable).with_name("cirloc"), *words], stdout=2)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(1)
    cpu_s, wall_s = usage.ru_utime + usage.ru_stime, time.monotonic() - started
    return f"{wall_s:.0f} s, {cpu_s:.0f} CPU-s, {usage.ru_maxrss / 1e6:.1f} GB"


def cells(scores):
    shares = (f"{scores['radius_coverage']:.1%}", f"{scores['confident_wrong']:.2%}")
    return [f"{scores['mae_m']:.3f}", *shares, f"{scores['z_mae_m']:.2f}"]


def main(data, out, rows):
    out.mkdir(exist_ok=True)
    with h5py.File(data / "traffic.h5") as whole, h5py.File(out / "first-day.h5", "w") as start:
        copy_start(whole, start, FIRST_DAY_S)
    print("| row | located |" + " error | in radius | wrong | z error |" * 2 + " cost |")
    for name in rows:
        (command, scored), bundle, cost = ROWS[name], out / name, ""
        words = [word.format(data=data, out=out) for word in command.split()]
        if not bundle.exists() and words[0] == "train":
            cost = timed(*words, "--out", out / f"{name}-model")
            run("split-model", out / f"{name}-model", "--out", bundle)
        elif not bundle.exists():
            cost = timed(*words, "--out", bundle)
        printed = run("cirloc", "evaluate", bundle, data / f"{scored}.h5", "--skip-s", 2, "--json")
        scores = json.loads(printed)
        row = [name, f"{scores['located']:.2%}", *cells(scores), *cells(scores["tracked"]), cost]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or ROWS)
