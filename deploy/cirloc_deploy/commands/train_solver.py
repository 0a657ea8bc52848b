"""`cirloc train-solver`."""

import json
from pathlib import Path

import click

from cirloc_central.solvers import METHODS
from cirloc_shared.console import NEW, Command, force_option, json_option


@click.command("train-solver", cls=Command)
@click.option("--out", type=NEW, required=True, help="The TFLite file to write.")
@click.option("--method", type=click.Choice(METHODS[:2]), default=METHODS[0])
@click.option("--steps", type=click.IntRange(1), help="By default, as many as the shipped network.")
@click.option("--blocks", type=click.IntRange(1, 32), help="By default, as in the shipped network.")
@click.option("--no-attention", is_flag=True, help="Leave out the paper's self-attention.")
@click.option("--no-observation-error", is_flag=True, help="Train without equation 1.")
@click.option("--no-environment-error", is_flag=True, help="Train without equation 2.")
@click.option("--seed", type=click.IntRange(0, 2**31), default=0)
@force_option
@json_option
def command(
    out: Path,
    method: str,
    steps: int | None,
    blocks: int | None,
    no_attention: bool,
    no_observation_error: bool,
    no_environment_error: bool,
    seed: int,
    force: bool,
    as_json: bool,
) -> None:
    """Train a network for `cirloc solve --weights`, on simulated pseudo-ranges alone."""
    from cirloc_shared.quiet import silenced

    with silenced():
        from cirloc_training.irls.train import Recipe, train_solver

    kept = (not no_attention, not no_observation_error, not no_environment_error)
    scores = train_solver(Recipe(method != METHODS[0], steps, blocks, seed, *kept), out, force)
    if as_json:
        click.echo(json.dumps(scores))
        return
    click.echo(f"{'simulated':<10}" + "".join(f"{key:>15}" for key in scores["network"]))
    for name, score in scores.items():
        click.echo(f"{name:<10}" + "".join(f"{value:15.3f}" for value in score.values()))
