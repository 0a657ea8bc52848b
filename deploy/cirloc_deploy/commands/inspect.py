"""`cirloc inspect`"""

import json
from pathlib import Path

import click

from cirloc_shared.console import EXISTING, Command, json_option


@click.command(cls=Command)
@click.argument("path", type=EXISTING)
@json_option
def command(path: Path, as_json: bool) -> None:
    """Check and summarize the recording, model or bundle at PATH."""
    from cirloc_deploy.summary import as_text, summarize

    facts = summarize(path)
    click.echo(json.dumps(facts) if as_json else as_text(facts))
