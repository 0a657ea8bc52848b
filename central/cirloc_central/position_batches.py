"""Positions as gRPC messages, and back."""

import numpy as np

from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Positions
from cirloc_shared.timebase import TimeBase

MAX_POSITIONS = 4096

# Columns of repeated fixed-size numbers. Protobuf packs them as plain little-endian arrays, so
# they go in and out as bytes, several times as fast as through Python's numbers.
_COLUMNS = {
    "tag": ("<u4", ()),
    "utc_ns": ("<i8", ()),
    "counter": ("<i8", ()),
    "position": ("<f4", (3,)),
    "radius_m": ("<f4", ()),
    "tracked": ("<f4", (3,)),
    "velocity": ("<f4", (3,)),
    "z_radius_m": ("<f4", ()),
    "tracked_radius_m": ("<f4", ()),
}


def legend(bundle: Bundle, addresses: dict[int, str] | None = None) -> pb.Legend:
    site, base = bundle.manifest.site, TimeBase.of(bundle.manifest.site.radio)
    return pb.Legend(
        receivers=site.names,
        tag_names=site.tag_names,
        tag_addresses=addresses,
        z_assumed=bundle.manifest.height_m is not None,
        counter_rate_hz=base.rate_hz,
        counter_bits=base.bits,
        bundle_id=bundle.id,
        free_clocks=base.free_clocks,
    )


def pack(positions: Positions) -> pb.PositionBatch:
    """At most MAX_POSITIONS positions, all late or all live."""
    columns = {
        name: getattr(positions, name).astype(dtype, copy=False).tobytes()
        for name, (dtype, _) in _COLUMNS.items()
    }
    batch = pb.PositionBatch.FromString(pb.PositionColumns(**columns).SerializeToString())
    batch.used = np.packbits(positions.used, axis=1, bitorder="little").tobytes()
    batch.late = bool(positions.late.any())
    if positions.time_in_doubt.any():
        batch.time_in_doubt = positions.time_in_doubt.tobytes()
    return batch


def unpack(batch: pb.PositionBatch, legend: pb.Legend) -> Positions:
    raw, receivers = pb.PositionColumns.FromString(batch.SerializeToString()), len(legend.receivers)
    columns = {
        name: np.frombuffer(getattr(raw, name), dtype).reshape(-1, *shape)
        for name, (dtype, shape) in _COLUMNS.items()
    }
    count = len(columns["tag"])
    if not raw.z_radius_m:  # from a server of release 0.1.0
        columns["z_radius_m"] = np.full(count, 0 if legend.z_assumed else np.nan, np.float32)
        columns["tracked_radius_m"] = np.full(count, np.nan, np.float32)
    bits = np.frombuffer(batch.used, np.uint8).reshape(-1, (receivers + 7) // 8)
    return Positions(
        **columns,
        used=np.unpackbits(bits, axis=1, count=receivers, bitorder="little").view(bool),
        late=np.full(count, batch.late),
        time_in_doubt=np.frombuffer(batch.time_in_doubt or bytes(count), bool),
    )
