"""Records as packed columns in gRPC batches, and bundles as gRPC messages."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import schema
from cirloc_shared.bundle import Bundle, Manifest
from cirloc_shared.columns import Records
from cirloc_shared.errors import CirlocError
from cirloc_shared.tag_table import MAX_TAGS, TagTable

PROTOCOL = 1
MAX_SHARDS = 64
MAX_BATCH_BYTES = 1 << 18
LIVE_WINDOW, READ_ACK_EVERY = 40, 16
"""Live batches. TCP alone would let thousands queue up, and each stream lag by another time."""
LEAST_PERIOD_NS = 10_000_000
"""Between the batches of a busy agent, unless its server asks for a longer time."""
MAX_SPAN = 1 << 32
"""Fine ticks from a batch's first record to its last and its watermark: far less than a wrap."""
LINK_DELAY_NS = 500_000_000
"""How long a window may take to reach its agent, where no sound watermark says otherwise."""
_TAG_AND_TIME_BYTES = 6
_INDEX, _TIME = np.dtype("<u2"), np.dtype("<u4")
_LATENT_TYPES = {name: np.dtype(name) for name in ("int8", "float32")}


def record_bytes(manifest: Manifest) -> int:
    return _TAG_AND_TIME_BYTES + manifest.latents * _LATENT_TYPES[manifest.latent_type].itemsize


def hello(manifest: Manifest, encoder_id: str, **fields: Any) -> pb.Hello:
    """What opens the stream of an agent that encodes with `manifest`."""
    latents: Any = {"latents": manifest.latents, "latent_type": manifest.latent_type}
    return pb.Hello(protocol=PROTOCOL, encoder_id=encoder_id, **latents, **fields)


def fits(records: Records, watermark: int) -> bool:
    """Whether one batch can hold them. Times and the watermark must be unwrapped alike."""
    if not len(records):
        return True
    span = max(int(records.t_cir.max()), watermark) - int(records.t_cir.min())
    return len(records) <= _most(records) and span < MAX_SPAN


def cut(records: Records, watermark: int) -> Iterator[tuple[Records, int]]:
    """Cut records into parts that each fit a batch, at least one, each with its own watermark."""
    if fits(records, watermark):
        yield records, watermark
        return
    records = records[np.argsort(records.t_cir)]
    while len(records):
        limit = int(records.t_cir[0]) + MAX_SPAN - 1
        end = min(_most(records), int(records.t_cir.searchsorted(limit, "right")))
        part, records = records[:end], records[end:]
        mark = min(watermark, limit, *records.t_cir[:1].tolist())
        yield part, mark
    if mark < watermark:
        yield records, watermark


def _most(records: Records) -> int:
    return MAX_BATCH_BYTES // (_TAG_AND_TIME_BYTES + records.latents[:1].nbytes)


class Packer:
    """The sending end of one stream."""

    def __init__(self, mask: int) -> None:
        self._mask = mask
        self._tags = TagTable()

    def pack(self, records: Records, watermark: int, batch: pb.Batch) -> None:
        """Put one part from `cut` into `batch`."""
        batch.watermark = watermark & self._mask
        if len(records):
            index, new, batch.forget_tags = self._tags.look_up(records.tag)
            base = int(records.t_cir.min())
            batch.base = base & self._mask
            if len(new):
                batch.new_tags = new.astype("<u4").tobytes()
            batch.tag_index = index.astype("<u2", copy=False).tobytes()
            batch.time = (records.t_cir - base).astype("<u4").tobytes()
            batch.latents = records.latents.tobytes()


class Unpacker:
    """The receiving end of one stream."""

    def __init__(self) -> None:
        self._tags = np.empty(0, np.uint32)

    def unpack(self, batch: pb.Batch, base: int, manifest: Manifest | None) -> Records:
        """The records of `batch`, whose base time unwraps to `base`.

        Without the manifest of the batch's encoder, the latents are left out.
        """
        index, time, new = batch.tag_index, batch.time, batch.new_tags
        count = len(index) // 2
        latents = batch.latents if manifest else b""
        size = len(index) + len(time) + len(latents)
        if len(index) % 2 or len(new) % 4 or len(time) != 4 * count or size > MAX_BATCH_BYTES:
            raise CirlocError("a batch is too large, or its columns differ in length")
        if manifest and size != count * record_bytes(manifest):
            raise CirlocError(f"a batch does not have {manifest.latents} latents a record")
        if batch.forget_tags:
            self._tags = self._tags[:0]
        if len(self._tags) + len(new) // 4 > MAX_TAGS:
            raise CirlocError(f"a stream's tag table has more than {MAX_TAGS} tags")
        if new:
            self._tags = np.concatenate([self._tags, np.frombuffer(new, "<u4")])
        try:
            tag = self._tags.take(np.frombuffer(index, _INDEX))
        except IndexError:
            raise CirlocError("a batch names a tag that is not in its stream's table") from None
        values = np.frombuffer(latents, _LATENT_TYPES[manifest.latent_type if manifest else "int8"])
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise CirlocError("a batch holds a latent that is not a number")
        t_cir = np.frombuffer(time, _TIME).astype(np.int64)
        t_cir += base
        return Records(tag, t_cir, values.reshape(count, manifest.latents if manifest else 0))


def pack_bundle(bundle: Bundle) -> pb.BundleFiles:
    return pb.BundleFiles(manifest=bundle.manifest_json, files=bundle.files)


def unpack_bundle(message: pb.BundleFiles) -> Bundle:
    manifest = schema.parse(Manifest, message.manifest, "json", "the bundle's manifest")
    return Bundle(manifest, dict(message.files))


def require_same_site(running: Manifest, offered: Manifest) -> None:
    """Running agents and servers can change their model, but not their site or radio."""
    old, new = running.site, offered.site
    problems = old.radio.conflicts(new.radio)
    if old.name != new.name:
        problems.append(f"its site is {new.name!r}, not {old.name!r}")
    if problems:
        raise CirlocError(f"the bundle is for another site or radio: {'; '.join(problems)}")
