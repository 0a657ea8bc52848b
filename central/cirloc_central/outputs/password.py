"""Passwords, which come from files so that no process list or log shows them."""

from pathlib import Path

from cirloc_shared.errors import CirlocError

MAX_BYTES = 1024


def read_password(path: Path) -> bytes:
    with path.open("rb") as file:
        lines = file.read(MAX_BYTES + 1).removeprefix(b"\xef\xbb\xbf").strip(b"\r\n").splitlines()
    if len(lines) != 1 or len(lines[0]) >= MAX_BYTES:
        raise CirlocError(f"{path} must hold one line: the password")
    return lines[0]
