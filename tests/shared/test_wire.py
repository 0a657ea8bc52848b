import numpy as np
import pytest

from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.columns import Records
from cirloc_shared.timebase import unwrap


@pytest.mark.parametrize("seed", range(12))
def test_records_survive_cutting_packing_and_a_full_tag_table(bundle, seed):
    rng, manifest = np.random.default_rng(seed), Bundle.read(bundle).manifest
    packer, unpacker = wire.Packer(2**46 - 1), wire.Unpacker()
    origin = int(rng.integers(0, 2**56))
    for _ in range(5):
        count, span = rng.choice([0, 1, 300, 40_000]), 2 ** rng.integers(20, 38)
        tag = rng.integers(0, rng.choice([5, 2**32]), count, np.uint32)
        t_cir = origin + np.sort(rng.integers(0, span, count)) + np.arange(count)
        sent = Records(tag, t_cir, rng.integers(-128, 128, (count, 8), np.int8))
        parts, promised = [], 0
        for part, watermark in wire.cut(sent, origin + span):
            packer.pack(part, watermark, batch := pb.Batch())
            assert batch.ByteSize() < 2 * wire.MAX_BATCH_BYTES
            parts.append(unpacker.unpack(batch, unwrap(batch.base, origin, 46), manifest))
            assert (parts[-1].t_cir >= promised).all()
            promised = watermark
        got = Records.concatenate(parts)
        for name in sent.__match_args__:
            np.testing.assert_array_equal(getattr(got, name), getattr(sent, name))
