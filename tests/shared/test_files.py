import os
import subprocess
import sys

from cirloc_shared.files import atomic

WRITER = """
import pathlib, sys
from cirloc_shared.files import atomic
with atomic(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    print(flush=True)
    input()
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def write(path):
    with atomic(path, force=True) as draft:
        draft.write_text("whole")


def test_the_next_command_removes_a_killed_ones_draft_and_spares_a_running_ones(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write(tmp_path / "ours")
        assert [path.read_text() for path in tmp_path.rglob("theirs")] == ["half"]
        writer.kill()
    write(tmp_path / "ours")
    assert names(tmp_path) == ["ours"]


def test_a_folder_that_was_being_replaced_is_put_back(tmp_path):
    (old := tmp_path / ".cirloc-draft-killed/old/model").mkdir(parents=True)
    (old / "weights").write_text("the only copy")
    write(tmp_path / "ours")
    assert names(tmp_path) == ["model", "ours"]
    assert (tmp_path / "model/weights").read_text() == "the only copy"


def test_contents_are_synced_before_the_renaming_and_the_folder_after_it(tmp_path, monkeypatch):
    synced, out = [], tmp_path / "bundle"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, out.exists())))
    with atomic(out, marker="manifest") as draft:
        (draft / "manifest").write_text("{}")
    inodes = [path.stat().st_ino for path in (out / "manifest", out, tmp_path)]
    assert synced == list(zip(inodes, (False, False, True), strict=True))
