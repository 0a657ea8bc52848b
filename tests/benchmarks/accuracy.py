"""Trains networks on one recording, and prints the table of docs/accuracy.md."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import click


def run(command, *words):
    """The standard output of an installed command, whose progress and errors pass through."""
    path = Path(sys.executable).with_name(command)
    done = subprocess.run([path, *map(str, words)], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def print_rows(name, budget, *words):
    for method in json.loads(run("cirloc", "evaluate", *words, "--json"))["methods"]:
        errors = [f"{method[key] or float('nan'):.3f}" for key in ("mae_m", "cep_m", "ce95_m")]
        cells = [name or method["name"], *errors, f"{method['located']:.2%}", budget]
        click.echo(f"| {' | '.join(cells)} |")


@click.command()
@click.argument("recording", type=click.Path(exists=True))
@click.argument("networks", metavar="ARCH[=STEPS]...", nargs=-1)
@click.option("--holdout", default="long-slices", show_default=True)
@click.option("--minutes", type=float, help="The longest that each network trains.")
@click.option("--sample", type=int, help="Score the networks on this many held-out bursts.")
@click.option("--out", type=click.Path(path_type=Path), required=True, help="For the models.")
def main(recording, networks, holdout, minutes, sample, out):
    """Compare the classical baselines and each ARCH; `default` and `paper` as int8 bundles."""
    scored = [recording, "--holdout", holdout]
    click.echo("| method | MAE | CEP | CE95 | located | training |\n" + "|---" * 6 + "|")
    print_rows(None, "none", *scored, "--baseline", "lm", "--baseline", "ekf")
    for network in networks:
        arch, _, steps = network.partition("=")
        limits = ["--steps", steps] * bool(steps) + ["--minutes", minutes] * bool(minutes)
        model, started = out / network, cpu_s()
        run("cirloc", "train", *scored, "--arch", arch, "--out", model, *limits)
        taken = json.loads((model / "model.json").read_text())["steps"]
        budget = f"{taken:,} steps, {(cpu_s() - started) / 60:.1f} min"
        if arch in ("default", "paper"):
            run("split-model", model, "--out", model := out / f"{network}-bundle")
        print_rows(f"`{arch}`", budget, model, *scored, *["--sample", sample] * bool(sample))


if __name__ == "__main__":
    main()
