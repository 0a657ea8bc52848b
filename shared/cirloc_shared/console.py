"""What every console command shares: logging, error reporting and common options."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from cirloc_shared.address import Address
from cirloc_shared.errors import CirlocError

F = TypeVar("F", bound=Callable[..., Any])


def _address(text: object) -> Address:
    try:
        return Address.parse(str(text))
    except CirlocError as error:
        raise click.BadParameter(str(error)) from error


ADDRESS = click.types.FuncParamType(_address)
ADDRESS.name = "HOST:PORT"
EXISTING = click.Path(exists=True, path_type=Path)
NEW = click.Path(path_type=Path)

force_option = click.option("--force", is_flag=True, help="Replace the output if it exists.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class Command(click.Command):
    """A command that logs to standard error and reports a user's mistake in one message."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.update(help_option_names=["-h", "--help"], show_default=True)

    def invoke(self, ctx: click.Context) -> Any:
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", stream=sys.stderr)
        for role in ("shared", "edge", "central", "training", "deploy"):
            logging.getLogger(f"cirloc_{role}").setLevel(logging.INFO)
        # Each library reads its setting when it is first imported, which is after this point.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on our matrices, a second only spins
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would repeat what we report
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on `| head`
        except (CirlocError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            extra = "train" if error.name in ("keras", "scipy", "tensorflow", "tqdm") else "central"
            raise click.ClickException(
                f"this command needs {error.name}, which comes with cirloc's '{extra}' extra: "
                f"run pip install '.[{extra}]' in a checkout"
            ) from error


class Service(Command):
    """A command that runs for good, and whose options can also come from the environment."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["auto_envvar_prefix"] = "CIRLOC"


def security_options(command: F) -> F:
    """`--tls` and `--insecure`, the fields of `channels.Security`."""
    tls = click.option(
        "--tls",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="The folder of an identity from `cirloc certs`: use mutual TLS.",
    )
    insecure = click.option("--insecure", is_flag=True, help="Do without TLS off loopback.")
    return tls(insecure(command))
