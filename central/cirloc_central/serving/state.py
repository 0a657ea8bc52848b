"""What a server keeps across restarts: the bundle that it was upgraded to, and the drift."""

import os
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from cirloc_shared import schema
from cirloc_shared.bundle import MANIFEST, Bundle, sha256
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic

_ID = "[0-9a-f]{16}"


@dataclass(frozen=True, slots=True)
class Saved:
    FORMAT: ClassVar[int] = 1

    bundles: tuple[str, ...] = ()  # ids: the one in use, then the one before it
    drift_m: dict[str, dict[str, float]] = field(default_factory=dict)  # by calibration, receiver
    format: int = FORMAT

    def __post_init__(self) -> None:
        schema.require(all(re.fullmatch(_ID, b) for b in self.bundles), "bundles", "not ids")


def default_folder(port: int) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(home, "cirloc", str(port))


class State:
    """It belongs to the bundle on the command line: starting with another one starts afresh."""

    def __init__(self, folder: Path, started_with: Bundle) -> None:
        self._first, self._folder = started_with, folder / started_with.id
        self._file = self._folder / "state.json"
        self._saved = schema.read(Saved, self._file, "json") if self._file.exists() else Saved()

    def current(self) -> Bundle:
        return self._bundle(self._saved.bundles[0]) if self._saved.bundles else self._first

    def previous(self) -> Bundle:
        if len(self._saved.bundles) < 2:
            raise CirlocError("the server has not been upgraded, so there is nothing to go back to")
        return self._bundle(self._saved.bundles[1])

    def save_change(self, old: Bundle, new: Bundle) -> None:
        if new.id != self._first.id:
            with atomic(self._folder / new.id, force=True, marker=MANIFEST) as draft:
                new.write(draft)
        self._save(replace(self._saved, bundles=(new.id, old.id)))
        for path in self._folder.iterdir():
            if re.fullmatch(_ID, path.name) and path.name not in self._saved.bundles:
                shutil.rmtree(path)

    def drift_m(self, bundle: Bundle) -> list[float]:
        known = self._saved.drift_m.get(_calibration_id(bundle), {})
        return [known.get(name, 0.0) for name in bundle.manifest.site.names]

    def save_drift(self, bundle: Bundle, drift_m: list[float]) -> None:
        entry = dict(zip(bundle.manifest.site.names, drift_m, strict=True))
        drifts = self._saved.drift_m | {_calibration_id(bundle): entry}
        self._save(replace(self._saved, drift_m=drifts))

    def _bundle(self, bundle_id: str) -> Bundle:
        return self._first if bundle_id == self._first.id else Bundle.read(self._folder / bundle_id)

    def _save(self, saved: Saved) -> None:
        with atomic(self._file, force=True) as draft:
            draft.write_text(schema.to_json(saved))
        self._saved = saved


def _calibration_id(bundle: Bundle) -> str:
    return sha256(schema.to_json(bundle.manifest.calibration).encode())[:16]
