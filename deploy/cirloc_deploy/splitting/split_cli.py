"""The `split-model` command."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from cirloc_shared.console import EXISTING, NEW, Command, force_option, json_option


@click.command("split-model", cls=Command)
@click.argument("model", type=EXISTING)
@click.option("--out", metavar="BUNDLE", type=NEW, required=True, help="The folder to write.")
@click.option(
    "--quantize",
    type=click.Choice(["int8", "none"], case_sensitive=False),
    default="int8",
    help="Of the encoders and the latents. The head stays float.",
)
@click.option(
    "--encoders-from",
    metavar="BUNDLE",
    type=EXISTING,
    help="After `cirloc train --head-only`: keep this bundle's encoders, byte for byte.",
)
@json_option
@force_option
def main(
    model: Path, out: Path, quantize: str, encoders_from: Path | None, as_json: bool, force: bool
) -> None:
    """Cut MODEL into one TFLite encoder for each receiver, and the head."""
    from cirloc_deploy.split import split_model

    report = split_model(model, out, quantize == "int8", force, encoders_from)
    if as_json:
        click.echo(json.dumps(asdict(report)))
        return
    what = "error" if report.surveyed else "distance from the whole model's positions,"
    click.echo(f"mean {what} on {report.bursts:,} bursts that the model has trained on")
    rows = {f"  {name} model": f"{error:.4f} m" for name, error in report.error_m.items()}
    rows |= {
        "each encoder": f"{report.encoder_bytes / 1000:,.0f} kB",
        "head": f"{report.head_bytes / 1000:,.0f} kB",
        "encoder rate": f"{report.cirs_per_s:,.0f} CIRs a second on one core, with preparation",
        "record": f"{report.record_bytes} bytes",
        "encoder id": report.encoder_id,
        "bundle": str(out),
    }
    for label, value in rows.items():
        click.echo(f"{label:<19}{value}")
