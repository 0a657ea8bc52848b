"""Outputs that appear whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cirloc_shared.errors import CirlocError


def check_output(path: Path, force: bool, marker: str | None = None) -> None:
    """Refuse, before any work is done, an output that `atomic` should not write.

    `marker` names the file by which a folder is known to be an earlier output of the same kind.
    No other folder with anything in it is ever replaced.
    """
    if not path.exists():
        return
    if path.is_dir():
        if marker is None:
            raise CirlocError(f"{path} is a folder; give the name of a file")
        if not any(path.iterdir()):
            return
        if not (path / marker).is_file():
            raise CirlocError(f"{path} is a folder with other things in it; choose another name")
    elif marker is not None or not path.is_file():
        raise CirlocError(f"{path} exists and is another kind of file; choose another name")
    elif path.stat().st_size == 0:
        return
    if not force:
        raise CirlocError(f"{path} exists; choose another name, or replace it with --force")


@contextmanager
def atomic(path: Path, force: bool = False, marker: str | None = None) -> Iterator[Path]:
    """Yield a draft's path, and move the draft to `path` if the block ends without an error.

    With a `marker` (see `check_output`) the draft is an empty folder, else a file yet to be made.
    """
    check_output(path, force, marker)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".cirloc-draft-") as scratch:
        draft = Path(scratch, "new", path.name)
        (draft if marker else draft.parent).mkdir(parents=True)
        yield draft
        if path.is_dir():
            shutil.move(path, Path(scratch, "old"))
        draft.replace(path)
