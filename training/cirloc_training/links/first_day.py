"""`cirloc survey-free`: the default model for a site, in seconds and without TensorFlow."""

import logging
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_central.locating.link_head import slot_count
from cirloc_shared.bundle import HEAD, MANIFEST, Bundle, EncoderEntry, Manifest, TestVectors, sha256
from cirloc_shared.calibration import Calibration
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output
from cirloc_shared.litert import Runner, output_scale
from cirloc_shared.recording import Measurements
from cirloc_shared.site import Site, listed
from cirloc_shared.site_changes import carried_over, unmoved
from cirloc_training.clipping import ADVICE, mostly_clipped
from cirloc_training.free_clocks import open_recording
from cirloc_training.labelled import require_near_origin
from cirloc_training.links import shipped
from cirloc_training.links.fits import Floats
from cirloc_training.links.observations import LEAST_LINKS
from cirloc_training.links.offsets import Witnesses
from cirloc_training.links.radio import describe_radio
from cirloc_training.links.site_calibration import (
    calibrated,
    reference_chunks,
    sample_size,
)
from cirloc_training.locate import Chain
from cirloc_training.self_checks import with_test_vectors

log = logging.getLogger(__name__)


def first_day(
    source: Path,
    out: Path,
    height_m: float | None = None,
    earlier: Bundle | None = None,
    force: bool = False,
) -> Manifest:
    """Write a bundle for the site of the recording `source`, whose labels are never read.

    It has the shipped networks, or those of `earlier` with all that they have learned.
    """
    check_output(out, force, MANIFEST)
    if not np.isfinite(height_m or 0):
        raise CirlocError("--height must be a finite number")
    with open_recording(source) as recording:
        site, references = recording.site, reference_chunks([recording])
        if site.positions is None:
            raise CirlocError(f"{source} has no receiver coordinates; put them in the site file")
        require_near_origin(site.positions)
        rows = np.random.default_rng(0).permutation(len(recording))[: sample_size(site)]
        tag = recording.labels.tag[rows := np.sort(rows)]
        traffic = Measurements.concatenate([chunk for _, chunk in recording.chunks(rows)])

    kinds = [traffic, *(bursts for bursts, _ in references)]
    if clipped := sorted({name for bursts in kinds for name in mostly_clipped(bursts, site)}):
        log.warning("the signal is clipped at receiver %s; %s", listed(clipped), ADVICE)
    bundle = shipped_bundle(site, traffic) if earlier is None else _carried_over(earlier, site)
    if height_m is not None:
        bundle = Bundle(replace(bundle.manifest, height_m=height_m), bundle.files)
    chain = Chain(bundle)

    def witnesses(bursts: Measurements, tag: NDArray[np.uint32], place: Floats | None) -> Witnesses:
        encoded = chain.encode(bursts, tag)
        enough = encoded.heard.sum(axis=1) >= LEAST_LINKS
        return Witnesses(encoded[enough], None if place is None else place[enough])

    reference = witnesses(traffic[:0], tag[:0], np.empty((0, 3)))
    for bursts, labels in references:
        reference = witnesses(bursts, labels.tag, labels.position)
    ordinary = ~np.isin(tag, [each.id for each in site.reference_tags])
    others = [witnesses(traffic[ordinary], tag[ordinary], None)]
    if not len(reference.bursts) + len(others[0].bursts):
        raise CirlocError(f"{source} has no burst with a signal at {LEAST_LINKS} receivers")
    run = Runner(bundle.file(HEAD), HEAD, slot_count(bundle.manifest))
    manifest = calibrated(
        bundle.manifest, run, reference, others, earlier.manifest if earlier else None
    )
    if deaf := [name for name in site.names if name not in manifest.calibration.offset_s]:
        raise CirlocError(
            f"{source}: no tag is heard by receiver {listed(deaf)}, so its timing offset is "
            "unknown; record a tag near it, or take it out of the site file"
        )
    bundle = with_test_vectors(Bundle(manifest, bundle.files), traffic)
    with atomic(out, force, MANIFEST) as draft:
        bundle.write(draft)
    return bundle.manifest


def shipped_bundle(site: Site, traffic: Measurements) -> Bundle:
    files = {name: (shipped.FOLDER / name).read_bytes() for name in (shipped.ENCODER, HEAD)}
    preparation, radio = describe_radio(site.radio, traffic.windows)
    entry = EncoderEntry(shipped.ENCODER, *output_scale(files[shipped.ENCODER]), radio=radio)
    manifest = Manifest(
        site,
        "default",
        "links",
        preparation,
        Calibration(),
        latents=shipped.LATENTS,
        encoders=dict.fromkeys(site.names, entry),
        tools={"cirloc": version("cirloc")},
        sha256={name: sha256(content) for name, content in files.items()},
        format=Manifest.FORMAT,
    )
    return Bundle(manifest, files)


def _carried_over(earlier: Bundle, site: Site) -> Bundle:
    before = earlier.manifest
    if before.head != "links":
        raise CirlocError("--from takes a bundle of the default model, made by this release")
    if differences := before.site.radio.differences(site.radio):
        raise CirlocError(f"the bundle is for another radio: {'; '.join(differences)}")
    if len(unmoved(before.site, site)) < LEAST_LINKS:
        raise CirlocError("the bundle is for another site: under three of its receivers are here")
    manifest = carried_over(earlier, site)
    return Bundle(replace(manifest, test=TestVectors(), made_from=""), earlier.files)
