"""What a model keeps when receivers are added, moved or retired."""

from dataclasses import replace

import numpy as np

from cirloc_shared.bundle import HEAD, Bundle, Manifest
from cirloc_shared.litert import fixed_width
from cirloc_shared.recording import MOVED_M
from cirloc_shared.site import Site


def unmoved(before: Site, after: Site) -> list[str]:
    """The receivers that both sites have, in the same place as far as is known."""
    places = {receiver.name: receiver.position for receiver in before.receivers}
    return [
        each.name
        for each in after.receivers
        if each.name in places
        and np.linalg.norm(np.subtract(each.position or 0, places[each.name] or 0)) <= MOVED_M
    ]


def carried_over(bundle: Bundle, site: Site) -> Manifest:
    """The bundle's manifest at `site`, but for its calibration and its test bursts.

    An added or moved receiver is a stranger to the head. An added one gets the most usual radio.
    """
    before = bundle.manifest
    kept, encoders = unmoved(before.site, site), before.encoders
    if before.head == "links" and len(site.names) != len(before.site.names):
        before = replace(before, slots=fixed_width(bundle.file(HEAD), "links"))
    if entries := list(encoders.values()):
        radios = np.array([entry.radio for entry in entries])
        usual = entries[np.linalg.norm(radios - radios.mean(axis=0), axis=1).argmin()]
        encoders = {name: encoders.get(name, usual) for name in site.names}
    traits = {name: before.traits[name] for name in kept if name in before.traits}
    link_map = {name: before.link_map[name] for name in kept if name in before.link_map}
    return replace(before, site=site, encoders=encoders, traits=traits, link_map=link_map)
