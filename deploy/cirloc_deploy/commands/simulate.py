"""`cirloc simulate`"""

from dataclasses import replace
from pathlib import Path

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output


@click.command(cls=Command)
@click.argument("hall", type=EXISTING, required=False)
@click.option("--out", type=NEW, required=True, help="The recording to write.")
@click.option("--site-out", type=NEW, help="Also write the matching site file.")
@click.option("--plant", is_flag=True, help="A working plant, in place of HALL.")
@click.option(
    "--random-site",
    type=click.IntRange(0),
    metavar="SEED",
    help="A random plant, in place of HALL.",
)
@click.option(
    "--grid",
    type=click.IntRange(4, 1024),
    metavar="RECEIVERS",
    help="A plant with so many under its ceiling, in place of HALL.",
)
@click.option("--survey", is_flag=True, help="One tag on a trolley, on lines 2 m apart.")
@click.option("--rearranged", is_flag=True, help="After some of the obstacles have moved.")
@click.option("--unlabelled", is_flag=True, help="Leave the true positions out.")
@click.option("--bursts", type=int, help="How many bursts, of all tags together.")
@click.option("--tags", type=int, help="How many moving tags.")
@click.option(
    "--track",
    "kind",
    type=click.Choice(["meander", "wander", "roam", "trolley"]),
    help="How they move.",
)
@click.option("--receivers", type=int, help="Put this many receivers along the walls.")
@click.option("--taps", type=int, help="The length of a window.")
@click.option(
    "--beacon-hz", type=float, help="Let the clocks run free; each reference tag sends this often."
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Draws the noise and the losses.")
@force_option
def command(
    hall: Path | None,
    out: Path,
    site_out: Path | None,
    plant: bool,
    random_site: int | None,
    grid: int | None,
    survey: bool,
    rearranged: bool,
    unlabelled: bool,
    receivers: int | None,
    taps: int | None,
    beacon_hz: float | None,
    seed: int,
    force: bool,
    **track: int | str | None,
) -> None:
    """Simulate a recording of the hall that the TOML file HALL describes.

    Without HALL it is a hall of 40 x 25 x 8 m with 9 racks and 12 receivers, in which 4 tags send
    30,000 bursts on a meander of 25 lines. The options replace what HALL says.
    """
    from cirloc_training import simulator
    from cirloc_training.simulator.scene import site_toml

    if bool(hall) + plant + (random_site is not None) + bool(grid) > 1:
        raise CirlocError("give only one of HALL, --plant, --random-site and --grid")
    if hall:
        scene = simulator.read_scene(hall)
    elif grid:
        scene = simulator.grid_plant(grid)
    elif random_site is not None:
        radio = simulator.random_plant(random_site).radio
        # Its trigger must fit the window that is asked for.
        radio = radio if taps is None else replace(radio, taps=taps)
        scene = simulator.random_plant(random_site, radio=radio)
        traffic = simulator.default_plant().track
        # Its own tags blink too seldom to be tracked.
        busy = replace(
            scene.track, bursts=traffic.bursts, tags=traffic.tags, rate_hz=traffic.rate_hz
        )
        scene = replace(scene, track=busy)
    else:
        scene = simulator.default_plant() if plant else simulator.Scene()
    if survey:
        scene = simulator.trolley_survey(scene)
    if rearranged:
        scene = simulator.rearranged(scene)
    given = {key: value for key, value in track.items() if value is not None}
    scene = replace(scene, track=replace(scene.track, **given))  # type: ignore[arg-type]
    if receivers is not None:
        scene = replace(scene, receivers=None, receiver_count=receivers)
    if taps is not None:
        scene = replace(scene, radio=replace(scene.radio, taps=taps))
    if beacon_hz is not None:
        crystals = replace(scene.crystals, beacon_hz=beacon_hz)
        scene = replace(scene, radio=replace(scene.radio, clocks="free"), crystals=crystals)
    paths = [path.resolve() for path in (hall, out, site_out) if path]
    if len(set(paths)) < len(paths):
        raise CirlocError("HALL, --out and --site-out must be different files")
    if site_out:
        check_output(site_out, force)
    bursts = simulator.simulate(scene, out, seed, force, labelled=not unlabelled)
    if site_out:
        with atomic(site_out, force) as draft:
            draft.write_text(site_toml(scene.site), encoding="utf-8")
    click.echo(f"{out}: {bursts:,} simulated bursts at {len(scene.site.receivers)} receivers")
