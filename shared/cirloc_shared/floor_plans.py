"""Reads the drawings that a site file names, so that they can travel in a manifest."""

import base64
from pathlib import Path

from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site

MAX_PLANS_BYTES = 8 << 20
_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"IEND\xaeB`\x82"  # the last chunk's name and checksum


def read_plans(site: Site, site_file: Path) -> dict[str, str]:
    """Each plan in base64, by the name that its floor gives it."""
    plans, room = {}, MAX_PLANS_BYTES
    for index, floor in enumerate(site.floors):
        if floor.plan is None or floor.plan in plans:
            continue
        key, path = f"{site_file}: floors[{index}].plan", site_file.parent / floor.plan
        if not path.is_file():
            raise CirlocError(f"{key}: there is no file {path}")
        if (room := room - path.stat().st_size) < 0:
            raise CirlocError(f"{key}: the plans are over {MAX_PLANS_BYTES >> 20} MB in all")
        content, kind = path.read_bytes(), floor.plan[-3:].upper()
        # An SVG may be saved as UTF-16.
        if not (
            content.startswith(_PNG) if kind == "PNG" else b"svg" in content.replace(b"\0", b"")
        ):
            raise CirlocError(f"{key}: {path} is not in the format {kind}")
        if kind == "PNG" and _PNG_END not in content:
            raise CirlocError(f"{key}: {path} is cut off; copy or export it again")
        plans[floor.plan] = base64.b64encode(content).decode()
    return plans
