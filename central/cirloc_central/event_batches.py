"""Events as gRPC messages, and back."""

from collections.abc import Mapping

import numpy as np

from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.events import Events


def pack(events: Events, tag_names: Mapping[int, str]) -> pb.EventBatch:
    tags = events.tag.tolist()
    return pb.EventBatch(
        id=events.id.tolist(),
        utc_ns=events.time_ns.tolist(),
        kind=events.kind.tolist(),
        tag=tags,
        zone=events.zone.tolist(),
        tag_names={tag: tag_names[tag] for tag in tag_names.keys() & tags},
    )


def unpack(batch: pb.EventBatch) -> Events:
    return Events(
        np.array(batch.id, np.int64),
        np.array(batch.utc_ns, np.int64),
        np.array(batch.kind, np.uint8),
        np.array(batch.tag, np.uint32),
        np.array(list(batch.zone), object),
    )
