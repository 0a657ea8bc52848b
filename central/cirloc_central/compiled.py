"""Numba's settings for the server's loops."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])

# Roundings may change, but NaN keeps its meaning. Dividing by zero gives infinity, as in numpy.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "arcp", "nsz"},
    "error_model": "numpy",
}


def compiled(function: Function) -> Function:
    """Compile `function` at its first call, and keep the result on disk if any folder allows it.

    The kept code is renewed only when the function's own file changes, so a compiled function
    must not call one in another file. After a change to the options, delete the `*.nbi` files.
    """
    try:
        return cast(Function, njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # the install, the home folder and NUMBA_CACHE_DIR are all read-only
        return cast(Function, njit(**_OPTIONS)(function))
