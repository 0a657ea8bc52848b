"""The `cirloc` command."""

import importlib
import pkgutil

import click

from cirloc_deploy import commands


class Commands(click.Group):
    """The modules of `cirloc_deploy.commands`, each imported when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(commands.__path__)
        return sorted(module.name.rstrip("_").replace("_", "-") for module in modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = "import_" if cmd_name == "import" else cmd_name.replace("-", "_")
        command: click.Command = importlib.import_module(f"{commands.__name__}.{module}").command
        return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="cirloc")
def main() -> None:
    """Locate radio tags from channel impulse responses. Start with `cirloc demo`."""
