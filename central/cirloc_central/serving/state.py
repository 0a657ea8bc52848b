"""What a server keeps across restarts: the bundle that it was upgraded to, and the drift."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from cirloc_central.changes.succession import is_same_site, restarted
from cirloc_shared import schema
from cirloc_shared.bundle import MANIFEST, Bundle, sha256
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic
from cirloc_shared.status import Alarm

_ID = "[0-9a-f]{16}"


@dataclass(frozen=True, slots=True)
class Saved:
    FORMAT: ClassVar[int] = 1

    bundles: tuple[str, ...] = ()  # ids: the one in use, then the one before it
    drift_m: dict[str, dict[str, float]] = field(default_factory=dict)  # by calibration, receiver
    rolled_back: bool = field(default=False, metadata=schema.OMIT_DEFAULT)  # from the second
    # The id of the bundle on the command line, by default the folder's name; and its `made_from`.
    started_with: str = field(default="", metadata=schema.OMIT_DEFAULT)
    started_model: str = field(default="", metadata=schema.OMIT_DEFAULT)
    notice: str = field(default="", metadata=schema.OMIT_DEFAULT)  # an alarm, until an upgrade
    format: int = FORMAT

    def __post_init__(self) -> None:
        schema.require(all(re.fullmatch(_ID, b) for b in self.bundles), "bundles", "not ids")


def default_folder(port: int) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home, "cirloc", str(port))


class State:
    """It lies in a folder under `root`, and follows its site from one command line to the next.

    What is damaged never keeps a server from starting. It raises an alarm until the next upgrade.
    """

    def __init__(self, root: Path, started_with: Bundle) -> None:
        self._first = started_with
        self._folder, notice = _find(root, started_with)
        self._file = self._folder / "state.json"
        self._set_aside = self._folder / "state.json.damaged"
        self._saved, self._damage, self._unsaved = Saved(notice=notice), "", ""
        try:
            self._saved = schema.read(Saved, self._file, "json")
        except (FileNotFoundError, NotADirectoryError):
            if self._set_aside.exists():
                self._damage = f"{self._set_aside} could not be read"
        except (CirlocError, OSError) as error:
            self._damage = str(error)
            with suppress(OSError):  # on a read-only disk it stays, and is found again
                self._file.replace(self._set_aside)

    def resume(self) -> Bundle:
        """The bundle that was in use, or what a new command line makes of it."""
        given, saved = self._first, self._saved
        earlier = saved.started_with or self._folder.name
        if earlier == given.id:
            self._saved = replace(saved, started_model=given.manifest.made_from)
            return self._current()
        stored = tuple(each for each in saved.bundles if each != earlier)
        self._saved = replace(
            saved,
            bundles=stored if stored[:1] == saved.bundles[:1] else (),
            started_with=given.id,
            started_model=given.manifest.made_from,
            notice="",
        )
        if (running := self._current()) is given:
            new, notice = given, ""
        else:
            new, notice = restarted(running, given, saved.started_model or earlier)
        self._saved = replace(self._saved, notice=notice)
        with self._alarm_if_unsaved():
            if new.id == running.id:
                self._save(self._saved)
            else:
                self._store(
                    running,
                    new,
                    replace(self._saved, bundles=(new.id, running.id), rolled_back=False),
                )
        return new

    def _current(self) -> Bundle:
        """The bundle that was in use or, if that is damaged, the last good one."""
        for bundle_id in self._saved.bundles[: 1 if self._saved.rolled_back else 2]:
            try:
                return self._bundle(bundle_id)
            except (CirlocError, OSError) as error:
                self._damage = str(error)
        return self._first

    def replaced(self) -> Bundle | None:
        """The bundle that was in use before, if it is intact. Agents may hold backlog of it."""
        with suppress(CirlocError, OSError):
            return self._bundle(self._saved.bundles[1]) if self._saved.bundles[1:] else None
        return None

    def before_upgrade(self) -> Bundle:
        """Once the server has gone back, that is the bundle in use, and never the rejected one."""
        if len(self._saved.bundles) < 2:
            raise CirlocError("the server has not been upgraded, so there is nothing to go back to")
        return self._bundle(self._saved.bundles[0 if self._saved.rolled_back else 1])

    def alarms(self) -> Iterator[Alarm]:
        if self._damage:
            message = "the saved state is damaged, so an upgrade may be lost; run `cirloc upgrade`"
            yield Alarm(
                "state", str(self._folder), f"{message} with the right bundle: {self._damage}"
            )
        if self._saved.notice:
            message = f"{self._saved.notice}; the next `cirloc upgrade` ends this alarm"
            yield Alarm("state", "restart", message)
        if self._unsaved:
            message = f"cannot keep its state for a restart (see --state): {self._unsaved}"
            yield Alarm("state", str(self._file), message)

    def confirm(self, bundle: Bundle) -> None:
        """An operator has asked for the bundle that is in use, so it is the right one."""
        if self._damage:
            self.save_change(bundle, bundle, rollback=False)
        elif self._saved.notice:
            self._save(replace(self._saved, notice=""))

    def save_change(self, old: Bundle, new: Bundle, rollback: bool) -> None:
        bundles = tuple(dict.fromkeys([new.id, old.id]))
        self._store(
            old, new, replace(self._saved, bundles=bundles, rolled_back=rollback, notice="")
        )
        self._set_aside.unlink(missing_ok=True)
        self._damage = ""

    def save_amendment(self, old: Bundle, new: Bundle) -> None:
        """`new` takes the place of `old`, so a rollback still undoes the operator's last change."""
        with self._alarm_if_unsaved():
            self._store(old, new, replace(self._saved, bundles=(new.id, *self._saved.bundles[1:])))

    def drift_m(self, bundle: Bundle) -> list[float]:
        known = self._saved.drift_m.get(_calibration_id(bundle), {})
        return [known.get(name, 0.0) for name in bundle.manifest.site.names]

    def save_drift(self, bundle: Bundle, drift_m: list[float]) -> bool:
        """Say whether it worked; if not, there is an alarm."""
        entry = dict(zip(bundle.manifest.site.names, drift_m, strict=True))
        drifts = self._saved.drift_m | {_calibration_id(bundle): entry}
        with self._alarm_if_unsaved():
            self._save(replace(self._saved, drift_m=drifts))
        return not self._unsaved

    @contextmanager
    def _alarm_if_unsaved(self) -> Iterator[None]:
        try:
            yield
            self._unsaved = ""
        except (CirlocError, OSError) as error:
            self._unsaved = getattr(error, "strerror", None) or str(error)

    def _store(self, old: Bundle, new: Bundle, saved: Saved) -> None:
        if new.id != self._first.id:
            with suppress(FileNotFoundError):  # even one without its manifest is ours to replace
                (self._folder / new.id / MANIFEST).touch()
            with atomic(self._folder / new.id, force=True, marker=MANIFEST) as draft:
                new.write(draft)
        if old.model_id == new.model_id:  # the drift holds wherever the offset is the same
            before, after = (each.manifest.calibration.offset_s for each in (old, new))
            known = saved.drift_m.get(_calibration_id(old), {})
            entry = {name: m for name, m in known.items() if before.get(name) == after.get(name)}
            saved = replace(saved, drift_m=saved.drift_m | {_calibration_id(new): entry})
        self._save(saved)
        for path in self._folder.iterdir():
            if re.fullmatch(_ID, path.name) and path.name not in saved.bundles:
                shutil.rmtree(path)

    def _bundle(self, bundle_id: str) -> Bundle:
        return self._first if bundle_id == self._first.id else Bundle.read(self._folder / bundle_id)

    def _save(self, saved: Saved) -> None:
        with atomic(self._file, force=True, private=True) as draft:
            draft.write_text(schema.to_json(saved))
        self._saved = saved


def _find(root: Path, given: Bundle) -> tuple[Path, str]:
    """The newest folder that is for `given`, or holds an upgrade of its site. Else a new one, and
    a notice if an upgrade is left behind."""
    notice = ""
    for file in sorted(root.glob("*/state.json"), key=os.path.getmtime, reverse=True):
        folder = file.parent
        try:
            saved = schema.read(Saved, file, "json")
            first = saved.started_with or folder.name
            if first == given.id:
                return folder, ""
            if saved.bundles and saved.bundles[0] != first:
                upgrade = Bundle.read(folder / saved.bundles[0])
                if is_same_site(upgrade.manifest.site, given.manifest.site):
                    return folder, ""
                notice = f"the upgrade in {folder} is not in use: it is for another site or radio"
        except (CirlocError, OSError) as error:
            if folder.name == given.id:
                return folder, ""
            notice = f"the state in {folder} is damaged, so an upgrade may be lost: {error}"
    return root / given.id, notice


def _calibration_id(bundle: Bundle) -> str:
    return sha256(schema.to_json(bundle.manifest.calibration).encode())[:16]
