"""`python -m tests.virtual --seeds 10000` runs many seeds, and `--seed N` replays one."""

import logging
import sys
import time
from collections import Counter
from pprint import pprint

import click

from tests.virtual.plan import draw, draw_free
from tests.virtual.site import simulate


@click.command()
@click.option("--seeds", default=10_000, help="How many to run.")
@click.option("--first", default=0, help="The first of them.")
@click.option("--seed", type=int, help="Show this one's plan, and run it alone.")
@click.option("--free", is_flag=True, help="Let the clocks run free.")
def main(seeds, first, seed, free):
    drawn = draw_free if free else draw
    logging.disable()
    if seed is not None:
        pprint(plan := drawn(seed))
        witness = simulate(plan)
        click.echo(f"passed: {len(witness.publications)} bursts, dropped {dict(witness.dropped)}")
        return
    failed, kinds, positions = 0, Counter(), Counter()
    for each in range(first, first + seeds):
        plan = drawn(each)
        kinds.update({fault.kind for fault in plan.faults})
        try:
            for first_time, *repeats in simulate(plan).publications.values():
                positions.update(all=1, late=first_time.late, repeated=len(repeats))
                positions.update(in_doubt=first_time.in_doubt)
        except Exception as error:
            failed += 1
            faults = ", ".join(dict.fromkeys(fault.kind for fault in plan.faults))
            click.echo(f"seed {each} ({faults}): {error!r}")
    click.echo(f"seeds with each fault: {dict(kinds)}\npositions: {dict(positions)}")
    click.echo(f"{failed} of {seeds} seeds failed, in {time.process_time():.0f} s of CPU")
    sys.exit(bool(failed))


main()
