"""Outputs that appear whole or not at all, also through a power cut."""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cirloc_shared.errors import CirlocError

_SCRATCH = ".cirloc-draft-"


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
def atomic(
    path: Path, force: bool = False, marker: str | None = None, private: bool = False
) -> Iterator[Path]:
    """Yield a draft's path, and move the draft to `path` if the block ends without an error.

    With a `marker` (see `check_output`) the draft is an empty folder, else a file yet to be made.
    A folder, and a `private` file, is closed to all but its owner and its group.
    """
    _remove_abandoned(path.resolve().parent)
    check_output(path, force, marker)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as scratch:
        draft, old = scratch / "new" / path.name, scratch / "old" / path.name
        (draft if marker else draft.parent).mkdir(parents=True)
        yield draft
        if marker or private:
            draft.chmod(draft.stat().st_mode & ~stat.S_IRWXO)
        for each in [*draft.rglob("*"), draft] if marker else [draft]:
            sync(each)
        if path.is_dir():
            old.parent.mkdir()
            path.replace(old)
        draft.replace(path)
        sync(path.parent)


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder for the block. It is locked, so only a killed command's seems abandoned."""
    while True:
        scratch = Path(tempfile.mkdtemp(dir=folder, prefix=_SCRATCH))
        with _locked(scratch) as ours:
            if ours:  # or another command has just taken it for abandoned
                try:
                    yield scratch
                finally:
                    _remove(scratch)
                return


def _remove_abandoned(folder: Path) -> None:
    """The drafts of commands that were killed."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        with suppress(OSError):  # it is another user's
            if not scratch.is_symlink() and scratch.stat().st_uid == os.geteuid():
                with _locked(scratch) as ours:
                    if ours:
                        _remove(scratch)


def _remove(scratch: Path) -> None:
    for old in scratch.glob("old/*"):  # it had been moved aside, and nothing took its place
        if not (scratch.parent / old.name).exists():
            old.replace(scratch.parent / old.name)
    shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _locked(scratch: Path) -> Iterator[bool]:
    with ExitStack() as stack:
        try:
            lock = stack.enter_context((scratch / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = (scratch / "lock").exists()
        except (BlockingIOError, FileNotFoundError):
            ours = False
        yield ours


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
