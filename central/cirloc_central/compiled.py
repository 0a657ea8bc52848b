"""Numba's settings for the server's loops."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
Record = Any  # one element of a structured array

# Roundings may change, but NaN keeps its meaning. Dividing by zero gives infinity, as in numpy.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "arcp", "nsz"},
    "error_model": "numpy",
}


def compiled(loop: Function) -> Function:
    """Compile `loop` at its first call, and keep the result on disk if any folder allows it.

    Numba would renew the kept code only when the loop's own file changes. So it is kept under a
    name that changes with every file of that folder. After a change to the options, or to what
    the loop uses from another folder, delete the `*.nbi` files.
    """
    loop.__qualname__ += _checksum(Path(loop.__code__.co_filename).parent)
    try:
        return cast(Function, njit(cache=True, **_OPTIONS)(loop))
    except RuntimeError:  # the install, the home folder and NUMBA_CACHE_DIR are all read-only
        return cast(Function, njit(**_OPTIONS)(loop))


def compilable(function: Function) -> Function:
    """Let compiled loops call `function`. To other callers it stays plain Python."""
    return register_jitable(**_OPTIONS)(function)


@cache
def _checksum(folder: Path) -> str:
    return f"_{zlib.crc32(b''.join(map(Path.read_bytes, sorted(folder.glob('*.py'))))):08x}"
