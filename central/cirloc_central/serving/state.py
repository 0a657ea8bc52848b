"""What a server keeps across restarts: the bundle that it was upgraded to, and the drift."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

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
    format: int = FORMAT

    def __post_init__(self) -> None:
        schema.require(all(re.fullmatch(_ID, b) for b in self.bundles), "bundles", "not ids")


def default_folder(port: int) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home, "cirloc", str(port))


class State:
    """It belongs to the bundle on the command line: starting with another one starts afresh.

    What is damaged never keeps a server from starting. It raises an alarm until the next upgrade.
    """

    def __init__(self, folder: Path, started_with: Bundle) -> None:
        self._first, self._folder = started_with, folder / started_with.id
        self._file = self._folder / "state.json"
        self._set_aside = self._folder / "state.json.damaged"
        self._saved, self._damage, self._unsaved = Saved(), "", ""
        try:
            self._saved = schema.read(Saved, self._file, "json")
        except (FileNotFoundError, NotADirectoryError):
            if self._set_aside.exists():
                self._damage = f"{self._set_aside} could not be read"
        except (CirlocError, OSError) as error:
            self._damage = str(error)
            with suppress(OSError):  # on a read-only disk it stays, and is found again
                self._file.replace(self._set_aside)

    def current(self) -> Bundle:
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
        if self._unsaved:
            message = f"cannot keep the drift for a restart (see --state): {self._unsaved}"
            yield Alarm("state", str(self._file), message)

    def confirm(self, bundle: Bundle) -> None:
        """An operator has asked for the bundle that is in use, so it is the right one."""
        if self._damage:
            self.save_change(bundle, bundle, rollback=False)

    def save_change(self, old: Bundle, new: Bundle, rollback: bool) -> None:
        if new.id != self._first.id:
            with suppress(FileNotFoundError):  # even one without its manifest is ours to replace
                (self._folder / new.id / MANIFEST).touch()
            with atomic(self._folder / new.id, force=True, marker=MANIFEST) as draft:
                new.write(draft)
        bundles = tuple(dict.fromkeys([new.id, old.id]))
        self._save(replace(self._saved, bundles=bundles, rolled_back=rollback))
        self._set_aside.unlink(missing_ok=True)
        self._damage = ""
        for path in self._folder.iterdir():
            if re.fullmatch(_ID, path.name) and path.name not in self._saved.bundles:
                shutil.rmtree(path)

    def drift_m(self, bundle: Bundle) -> list[float]:
        known = self._saved.drift_m.get(_calibration_id(bundle), {})
        return [known.get(name, 0.0) for name in bundle.manifest.site.names]

    def save_drift(self, bundle: Bundle, drift_m: list[float]) -> bool:
        """Say whether it worked; if not, there is an alarm."""
        entry = dict(zip(bundle.manifest.site.names, drift_m, strict=True))
        drifts = self._saved.drift_m | {_calibration_id(bundle): entry}
        try:
            self._save(replace(self._saved, drift_m=drifts))
            self._unsaved = ""
        except (CirlocError, OSError) as error:
            self._unsaved = getattr(error, "strerror", None) or str(error)
        return not self._unsaved

    def _bundle(self, bundle_id: str) -> Bundle:
        return self._first if bundle_id == self._first.id else Bundle.read(self._folder / bundle_id)

    def _save(self, saved: Saved) -> None:
        with atomic(self._file, force=True) as draft:
            draft.write_text(schema.to_json(saved))
        self._saved = saved


def _calibration_id(bundle: Bundle) -> str:
    return sha256(schema.to_json(bundle.manifest.calibration).encode())[:16]
