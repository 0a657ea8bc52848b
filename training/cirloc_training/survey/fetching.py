"""`cirloc record`: the agents' captures, fetched through a running server."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cirloc_central.client import Client
from cirloc_edge.tag_sample import ranks
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import capture, schema
from cirloc_shared.errors import CirlocError
from cirloc_shared.site import Site, listed

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Fetched:
    site: Site  # the server's
    always: NDArray[np.uint32]  # the tags that were kept at any rate
    share: float
    problem: CirlocError | None  # that cut the captures short; Ctrl-C is none

    def is_whole(self, tag: NDArray[np.uint32]) -> NDArray[np.bool_]:
        """Whether all receivers kept the tag. It takes a while until they agree on the share."""
        return ranks(tag, self.always) <= self.share


def fetch(
    client: Client, folder: Path, seconds: float, mb_per_s: float, tags: Sequence[str] = ()
) -> Fetched:
    """Fill `folder` with a capture for each receiver. `tags` are kept whatever the rate."""
    request = pb.RecordRequest(bytes_per_s=mb_per_s * 1e6)
    (first,) = client.record(request)
    site = schema.parse(Site, first.site, "json", "the server's site")
    request.seconds, request.tags[:] = seconds, [site.tag_id(tag) for tag in tags]
    paths, whole, share, problem = dict[str, Path](), set[str](), 1.0, None
    try:
        for part in client.record(request):
            if part.blocks and part.receiver in site.names:
                if part.receiver not in paths:
                    name = f"{site.index(part.receiver)}-{capture.label(part.receiver)}"
                    paths[part.receiver] = folder / f"{name}{capture.SUFFIX}"
                    paths[part.receiver].write_bytes(capture.header(part.receiver))
                with paths[part.receiver].open("ab") as file:
                    file.write(part.blocks)
            if part.receiver:
                share = min(share, part.tag_share)
            if part.last and not part.incomplete:
                whole.add(part.receiver)
    except KeyboardInterrupt:
        whole = set(paths)
    except CirlocError as error:
        problem, whole = error, set(paths)
    if not paths:
        raise problem or CirlocError(
            "no agent has sent anything: do they get datagrams, and are they of this release?"
        )
    if share < 1:
        log.warning("the rate allowed for about %.2g%% of the tags; see --mb-per-s", 100 * share)
    if broken := sorted(paths.keys() - whole):
        log.warning("these receivers' windows have gaps: %s", listed(broken))
    always = np.array([*request.tags, *(tag.id for tag in site.reference_tags)], np.uint32)
    return Fetched(site, always, share, problem)
