"""Keeps TensorFlow's and LiteRT's chatter off the console."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path


@contextmanager
def silenced() -> Iterator[None]:
    """Discard what is printed, also by native code, which obeys no logging setting."""
    sys.stderr.flush()
    console = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        sys.stderr.flush()
        os.dup2(console, 2)
        os.close(console)
