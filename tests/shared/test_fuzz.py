"""Mutated inputs for the parsers that we wrote. `make fuzz` gives each a million."""

import json
import os
import random
from contextlib import suppress
from dataclasses import asdict

import numpy as np
from google.protobuf.message import DecodeError

from cirloc_central.engine import Engine
from cirloc_central.locating.pipeline import Pipeline
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import schema, wire
from cirloc_shared.bundle import Bundle, EncoderEntry, Manifest
from cirloc_shared.calibration import Calibration
from cirloc_shared.columns import Records, Windows
from cirloc_shared.datagram import Codec
from cirloc_shared.errors import CirlocError
from cirloc_shared.preparation import Preparation
from cirloc_shared.site import Radio, Receiver, ReferenceTag, Site

INPUTS = int(os.environ.get("FUZZ_INPUTS", 5000))
MS = 1_000_000
ODD = [None, True, -1, 0, 2**70, 10**400, 1e308, float("nan"), "", "\0", "\ud800", [], [[]], {}]


def mutants(seed):
    rng = random.Random(0)
    for _ in range(INPUTS):
        data = bytearray(seed)
        for _ in range(rng.randint(1, 3)):
            at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 1, 2, 8])
            data[at : at + size] = rng.randbytes(rng.choice([size, size, size, 0, 3]))
        yield bytes(data)


def test_datagrams():
    codec, accepted = Codec(8), 0
    windows = Windows(np.ones(2, np.uint32), np.ones(2, np.int64), np.ones((2, 8, 2), np.float32))
    for data in mutants(codec.pack(windows, 0, 0)[0]):
        parsed = codec.parse([data])
        assert len(parsed.sequences) + parsed.bad.total() == 1
        assert np.isfinite(parsed.windows.cir).all()
        accepted += len(parsed.sequences)
    assert 0 < accepted < INPUTS


def test_batches_through_the_whole_engine(bundle):
    loaded = Bundle.read(bundle)
    engine, sessions = Engine(Pipeline(loaded), 20 * MS, 0), {}
    batch = pb.Batch(sequence=1, encoder_id=loaded.encoder_id, age_us=2**40, has_backlog=True)
    batch.watermark_ns, batch.in_doubt = 1, True
    records = Records(np.uint32([1, 2]), np.int64([2**50, 2**50 + 9]), np.ones((2, 8), np.int8))
    wire.Packer(2**56 - 1).pack(records, 2**50, batch)
    batch.forget_tags = True
    for index, name in enumerate(loaded.manifest.site.names):  # some are of release 0.1.0
        ping = pb.Ping() if index % 3 else None
        hello = wire.hello(loaded.manifest, loaded.encoder_id, receiver=name, ping=ping)
        sessions[index] = engine.connect(hello, 0)
    for count, data in enumerate(mutants(pb.Up(batch=batch).SerializeToString())):
        session, now = sessions[count % len(sessions)], count * MS
        with suppress(CirlocError, DecodeError):
            engine.receive(session, pb.Up.FromString(data), now)
        session.next()
        if count % 50 == 0:
            for positions, _ in engine.step(lambda now=now: now, 0):
                assert np.isfinite(positions.tracked).all()
            engine.acknowledge(None, 0)
    books = engine.assembler.books()
    assert 0 < books.received == books.done + books.waiting + sum(books.dropped.values())


def test_manifests():
    receivers = tuple(Receiver(name, (0, 0, 0), "h:1") for name in "abc")
    site = Site(Radio(1e8, 1e8, 60), receivers, (ReferenceTag(1, (1, 2, 3)),))
    encoders = dict.fromkeys("abc", EncoderEntry("e.tflite", 1, 0))
    fields = {"latents": 8, "encoders": encoders, "sha256": {"e.tflite": "0"}}
    manifest = Manifest(site, "x", "solver", Preparation(), Calibration(), **fields)
    document, rng, accepted = json.loads(json.dumps(asdict(manifest))), random.Random(0), 0

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    everywhere = list(places(document))
    for data in mutants(json.dumps(document).encode()):
        if rng.random() < 0.3:  # still JSON, but with an odd value somewhere
            node, key = rng.choice(everywhere)
            kept, node[key] = node[key], rng.choice(ODD)
            data, node[key] = json.dumps(document).encode(), kept
        with suppress(CirlocError):
            accepted += len(Bundle(schema.parse(Manifest, data, "json", "fuzz"), {}).encoder_id) > 0
    assert 0 < accepted < INPUTS
