"""Which model and which site a server goes on with, after an upgrade or a restart."""

import json
from dataclasses import fields, replace

from cirloc_central.changes.fitting import LEAST_UNMOVED, fitted
from cirloc_shared import schema
from cirloc_shared.bundle import Bundle, Manifest, sha256
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site
from cirloc_shared.site_changes import unmoved

MOST_OUTDATED = 1000
_EDITABLE = [each.name for each in fields(Site) if each.name not in ("radio", "name", "format")]


def edited(bundle: Bundle, wanted: Manifest) -> Bundle:
    """`bundle` with the site and the plans of `wanted`. It remembers what they replace."""
    new = fitted(bundle, wanted.site, wanted.plans)
    before, after = _digests(bundle.manifest.site), _digests(new.manifest.site)
    replaced = [digest for key, digest in before.items() if digest != after[key]]
    return _with_outdated(new, [*bundle.manifest.outdated, *replaced])


def successor(running: Bundle, new: Bundle) -> tuple[Bundle, list[str]]:
    """What is to run when `new` is given, and the keys of the running site that it keeps.

    A new model has the site of its recording. What a site file has replaced since, and what the
    model's site leaves out, is taken from the running site.
    """
    now = running.manifest
    if new.manifest.head == "none":
        return edited(running, new.manifest), []
    site, running_digests = new.manifest.site, _digests(now.site)
    kept = {
        key: getattr(now.site, key)
        for key, digest in _digests(site).items()
        if digest != running_digests[key]
        and (digest in now.outdated or getattr(site, key) in ((), None))
    }
    try:
        plans = now.plans | new.manifest.plans
        new = fitted(new, replace(site, **kept), plans) if kept or plans else new
    except CirlocError as error:
        what = ", ".join(kept)
        raise CirlocError(f"the bundle cannot take the running site's {what}: {error}") from error
    return _with_outdated(new, [*now.outdated, *new.manifest.outdated]), list(kept)


def restarted(running: Bundle, given: Bundle, earlier_model_id: str) -> tuple[Bundle, str]:
    """What an upgraded server runs once its command line has `given`, and any alarm about that."""
    if not is_same_site(running.manifest.site, given.manifest.site):
        return given, f"the upgrade to {running.id} is not in use: it is for another site or radio"
    no_model = given.manifest.head == "none"
    from_site_file = no_model or given.manifest.made_from  # as by `cirloc deploy`
    try:
        if no_model or given.model_id in (earlier_model_id, running.model_id):
            return edited(running, given.manifest) if from_site_file else running, ""
        new = given if from_site_file else successor(running, given)[0]
    except CirlocError as error:
        return running, f"the server runs on as it was upgraded, not as it was started: {error}"
    if running.model_id == earlier_model_id or running.manifest.head == "none":
        return new, ""  # its model was never upgraded
    return new, (
        f"the server was started on another model, in place of its upgrade to {running.id}; "
        "`cirloc rollback` returns to that"
    )


def is_same_site(one: Site, other: Site) -> bool:
    return not one.radio.conflicts(other.radio) and len(unmoved(one, other)) >= LEAST_UNMOVED


def _digests(site: Site) -> dict[str, str]:
    """By key. The order of a key's tables means nothing."""
    digests = {}
    for key in _EDITABLE:
        value = schema.to_document(getattr(site, key))
        items = sorted(map(json.dumps, value if isinstance(value, list) else [value]))
        digests[key] = sha256(json.dumps([key, items]).encode())[:16]
    return digests


def _with_outdated(bundle: Bundle, digests: list[str]) -> Bundle:
    outdated = tuple(dict.fromkeys(digests))[-MOST_OUTDATED:]
    return bundle.amended(replace(bundle.manifest, outdated=outdated))
