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
import numpy as np

from cirloc_shared.preparation import LinkPreparer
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
    "uwb-first-day": ("survey-free {out}/uwb-first-day.h5", "uwb-walks"),
    "uwb": ("train {data}/uwb-traffic.h5", "uwb-walks"),
    "uwb-16-first-day": ("survey-free {out}/uwb-16-first-day.h5", "uwb-16-walks"),
    "uwb-16": ("train {out}/uwb-16-traffic.h5", "uwb-16-walks"),
}
FEW_TAPS, FEW_LEAD_TAPS = 16, 4


def copy_start(source, target, seconds):
    """Copy an HDF5 group of a recording, with only the bursts of its first `seconds`."""
    target.attrs.update(source.attrs)
    early = source["time_s"][:] < source["time_s"][0] + seconds
    for name, item in source.items():
        if isinstance(item, h5py.Group):
            copy_start(item, target.create_group(name), seconds)
        else:
            target[name] = item[:][early] if len(item) == len(early) else item[:]


def copy_few_taps(source, target):
    """Copy a group with only the taps around each first path, as a board would send them."""
    target.attrs.update(source.attrs)
    for name, item in source.items():
        if isinstance(item, h5py.Group):
            copy_few_taps(item, target.create_group(name))
        elif name not in ("cir", "window_start"):
            target[name] = item[:]
    cir, radio = source["cir"][:], source.file.attrs
    windows = cir.reshape(-1, *cir.shape[2:])
    edge_taps = LinkPreparer(cir.shape[2], 1, 0.0)(windows).shift_taps.reshape(cir.shape[:2])
    first = (np.rint(edge_taps).astype(int) - FEW_LEAD_TAPS).clip(0, cir.shape[2] - FEW_TAPS)
    kept = first[..., None] + np.arange(FEW_TAPS)
    target["cir"] = np.take_along_axis(cir, kept[..., None], axis=2)
    ticks = source["window_start"][:] + first * round(
        radio["tick_rate_hz"] / radio["sample_rate_hz"]
    )
    target["window_start"] = ticks % 2 ** int(radio["counter_bits"])


def prepare(data, out, rows):
    """Write the recordings that are made from the plant's."""
    if any("uwb-16" in name for name in rows):
        for part in ("traffic", "walks"):
            copy(copy_few_taps, data / f"uwb-{part}.h5", out / f"uwb-16-{part}.h5")
    for name in (name for name in rows if name.endswith("first-day")):
        traffic = (out if "16" in name else data) / f"{name.replace('first-day', 'traffic')}.h5"
        copy(copy_start, traffic, out / f"{name}.h5", FIRST_DAY_S)


def copy(how, source, target, *arguments):
    with h5py.File(source) as whole, h5py.File(target, "w") as part:
        how(whole, part, *arguments)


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
    prepare(data, out, rows)
    print(
        "| row | located |" + " error | in radius | wrong | z error |" * 2 + " cost | z in bound |"
    )
    for name in rows:
        (command, scored), bundle, cost = ROWS[name], out / name, ""
        words = [word.format(data=data, out=out) for word in command.split()]
        if not bundle.exists() and words[0] == "train":
            cost = timed(*words, "--out", out / f"{name}-model")
            run("split-model", out / f"{name}-model", "--out", bundle)
        elif not bundle.exists():
            cost = timed(*words, "--out", bundle)
        walks = (out if "16" in scored else data) / f"{scored}.h5"
        printed = run("cirloc", "evaluate", bundle, walks, "--skip-s", 2, "--json")
        scores = json.loads(printed)
        row = [name, f"{scores['located']:.2%}", *cells(scores), *cells(scores["tracked"]), cost]
        row.append(f"{scores['z_radius_coverage']:.1%}")
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or ROWS)
