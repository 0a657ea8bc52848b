"""The default model's head, which takes a burst's links in slots and so fits any site."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared.bundle import HEAD_TRAITS, Manifest
from cirloc_shared.columns import HOPELESS_GEOMETRY, LOCATED, Bursts, Fixes, LinkFits
from cirloc_shared.site import TagHeights
from cirloc_shared.timebase import LIGHT_M_PER_S, TimeBase, unwrap

MAX_SLOTS = 16
"""Of a burst's links, the earliest so many are used."""
MAX_RANGE_M = 300.0
"""No link is further from a burst's earliest ones; how much further tells nothing."""
MAX_RADIUS_M = 50.0
"""A burst with a larger error radius is refused."""
STRAY_SCALES = 4.0
"""A link strays if its residual is so many times the larger scale of its error."""
UWB_TAP_M, NARROWBAND_TAP_M = 0.5, 1.5
"""A radio whose taps lie between these lengths counts as partly UWB."""
UWB_CUT_SHARE, MOST_CUT_M = 0.3, 0.2
"""A UWB radio's radius loses this share, but no more than the second number.

The network's margin is for narrow radios, and with it simulated UWB plants have 99% within the
radius. Wide radii keep nearly all of it, since they stand for rare errors of metres.
"""

# The channels of the input `links` [burst, slot, channel]. The first three are the receiver's
# coordinates, and its traits come last.
RANGE, HEARD, TRAITS = 3, 4, 5
LINK_CHANNELS = TRAITS + HEAD_TRAITS
# The channels of the input `burst` [burst, channel]: the length of a prepared tap, the z at which
# the tag is expected, the lowest and the highest z, and 1 if z is known.
TAP, USUAL, FLOOR, CEILING, KNOWN = range(BURST_CHANNELS := 5)

Floats = NDArray[np.floating[Any]]
Arrays = dict[str, NDArray[Any]]


def slot_count(manifest: Manifest) -> int:
    return manifest.slots or min(MAX_SLOTS, len(manifest.site.receivers))


def tap_m(manifest: Manifest) -> float:
    """The length of a prepared tap."""
    return LIGHT_M_PER_S / manifest.site.radio.sample_rate_hz * manifest.preparation.stride


def uwb_share(manifest: Manifest) -> float:
    """1 for a UWB radio, and 0 for a narrow one."""
    return float(np.interp(tap_m(manifest), (UWB_TAP_M, NARROWBAND_TAP_M), (1, 0)))


class HeadInputs:
    """Lays bursts out as the head takes them. Training uses it too."""

    def __init__(self, manifest: Manifest) -> None:
        site = manifest.site
        self._base, self._slots = TimeBase.of(site.radio), slot_count(manifest)
        self._by_receiver = np.zeros((len(site.receivers), LINK_CHANNELS), np.float32)
        self._by_receiver[:, :RANGE] = site.positions
        for index, name in enumerate(site.names):
            self._by_receiver[index, TRAITS:] = manifest.traits.get(name, 0)
        heights_m = manifest.usual_height_m, *site.z_range_m
        self._burst = np.array([tap_m(manifest), *heights_m, 0], np.float32)
        self._tag_heights, self._height_m = TagHeights(site), manifest.height_m

    def __call__(
        self, bursts: Bursts, offset_s: Floats, height_m: Floats | None = None
    ) -> tuple[Bursts, Arrays]:
        """The bursts with just the head's slots, and its inputs `links` and `burst`.

        `offset_s` [receiver] is taken off the times. `height_m` [burst] replaces the heights that
        the site knows.
        """
        range_m = self._ranges_m(bursts, offset_s)
        if bursts.heard.shape[1] != self._slots:
            bursts, range_m = _earliest(bursts, range_m, self._slots)
        links = self._by_receiver.take(bursts.receiver, axis=0)
        links[..., RANGE], links[..., HEARD] = range_m, bursts.heard

        burst = np.tile(self._burst, (len(bursts), 1))
        known_m = self._tag_heights(bursts.tag) if height_m is None else height_m
        if self._height_m is not None:
            known_m[np.isnan(known_m)] = self._height_m
        if (known := ~np.isnan(known_m)).any():
            burst[known, USUAL:KNOWN], burst[known, KNOWN] = known_m[known, None], 1
        return bursts, {"links": links, "burst": burst}

    def _ranges_m(self, bursts: Bursts, offset_s: Floats) -> NDArray[np.float32]:
        """[burst, slot] calibrated arrivals, from each burst's second: the first may be wild."""
        rows = np.arange(len(bursts))
        one = bursts.t_cir[rows, bursts.heard.argmax(axis=1), None]
        seconds = unwrap(bursts.t_cir - one, 0, self._base.bits) / self._base.rate_hz
        metres = ((seconds - offset_s.take(bursts.receiver)) * LIGHT_M_PER_S).astype(np.float32)
        metres[~bursts.heard] = 1e9
        metres -= np.sort(metres, axis=1)[:, min(1, metres.shape[1] - 1), None]
        clipped: NDArray[np.float32] = metres.clip(-MAX_RANGE_M, MAX_RANGE_M)
        return clipped


def _earliest(
    bursts: Bursts, range_m: NDArray[np.float32], slots: int
) -> tuple[Bursts, NDArray[np.float32]]:
    """The earliest links in exactly `slots` slots, of which the last ones may be empty."""
    width = range_m.shape[1]
    order = np.argsort(np.where(bursts.heard, range_m, np.inf), axis=1)
    at = order[:, np.minimum(np.arange(slots), width - 1)] + width * np.arange(len(bursts))[:, None]
    heard = bursts.heard.take(at) & (np.arange(slots) < width)
    latents = bursts.latents.reshape(range_m.size, *bursts.latents.shape[2:]).take(at, axis=0)
    chosen = Bursts(bursts.tag, bursts.receiver.take(at), bursts.t_cir.take(at), latents, heard)
    return chosen, range_m.take(at)


class LinkHead:
    """`run` is the network: a bundle's TFLite model, or the same in Keras.

    Its outputs are `fix` [burst, 5]: x, y, z, the radius and z's; and `fits` [burst, slot, 7]:
    the columns of `LinkFits` from `slope` on.
    """

    def __init__(self, manifest: Manifest, run: Callable[..., Arrays]) -> None:
        self._inputs, self._run = HeadInputs(manifest), run
        self._cut_share = UWB_CUT_SHARE * uwb_share(manifest)
        # All receivers run the same encoder, so their latents have one scale.
        scales = [(entry.scale, entry.zero_point) for entry in manifest.encoders.values()]
        self._scale, self._zero = np.array(scales[0] if scales else (1, 0), np.float32)

    def __call__(self, bursts: Bursts, offset_s: Floats, height_m: Floats | None = None) -> Fixes:
        bursts, inputs = self._inputs(bursts, offset_s, height_m)
        if bursts.latents.shape[2]:
            inputs["latents"] = (bursts.latents - self._zero) * self._scale
        out = self._run(**inputs)
        fix, fits = out["fix"], out["fits"]
        # One copy makes each column contiguous, which all that follows is the faster for.
        links = LinkFits(bursts.receiver, fits[..., :3], *fits.transpose(2, 0, 1)[3:].copy())
        radius_m = fix[:, 3] - np.minimum(self._cut_share * fix[:, 3], MOST_CUT_M)
        radius_m = np.maximum(radius_m, _discord_m(links, bursts))
        trusted = (radius_m <= MAX_RADIUS_M) & np.isfinite(fix.sum(axis=1))
        refusal = np.where(trusted, LOCATED, HOPELESS_GEOMETRY).astype(np.uint8)
        return Fixes(fix[:, :3].copy(), radius_m, fix[:, 4].copy(), refusal, links)


def _discord_m(links: LinkFits, bursts: Bursts) -> NDArray[np.float32]:
    """[burst] the mean residual of the links that stray, where over a third do; else 0.

    When most receivers' times are wrong, a few links agree by chance, and the network trusts them.
    """
    size_m = np.abs(links.residual_m)
    strays = (bursts.heard & (size_m > STRAY_SCALES * links.late_m)).astype(np.float32)
    count = np.einsum("ij->i", strays)
    mean_m = np.einsum("ij,ij->i", size_m, strays) / np.maximum(count, 1)
    return np.asarray(mean_m * (3 * count > bursts.links()))
