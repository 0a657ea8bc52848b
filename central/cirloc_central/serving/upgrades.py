"""Changes a running site over to another bundle."""

import asyncio
import logging
import time
from collections.abc import Callable

import grpc
import numpy as np

from cirloc_central.engine import Engine
from cirloc_central.locating.pipeline import Pipeline
from cirloc_central.serving.access import Access, Context
from cirloc_central.serving.ingest import Ingest
from cirloc_central.serving.state import State
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError

log = logging.getLogger(__name__)

NOTICE_NS = 400_000_000
"""The agents hear of the switch so long before its time."""
OVERLAP_S = 2.0


def load(bundle: Bundle, state: State) -> Pipeline:
    pipeline = Pipeline(bundle)
    pipeline.drift.drift_m = np.array(state.drift_m(bundle))
    return pipeline


class Upgrades:
    def __init__(self, engine: Engine, ingest: Ingest, state: State, access: Access) -> None:
        self._engine, self._ingest, self._state, self._access = engine, ingest, state, access

    async def Upgrade(self, request: pb.BundleFiles, context: Context) -> pb.Changeover:
        return await self._serve(lambda: wire.unpack_bundle(request), context)

    async def Rollback(self, _: pb.Empty, context: Context) -> pb.Changeover:
        return await self._serve(self._state.previous, context)

    async def _serve(self, fetch: Callable[[], Bundle], context: Context) -> pb.Changeover:
        await self._access.require(context, "admin")
        try:
            # A caller that hangs up must not leave the site half way.
            return await asyncio.shield(self._change(fetch))
        except (CirlocError, OSError) as error:
            log.warning("the bundle stays as it is: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"nothing changed: {error}")

    async def _change(self, fetch: Callable[[], Bundle]) -> pb.Changeover:
        engine = self._engine
        async with self._ingest.changing:
            old = engine.current.bundle
            pipeline = await asyncio.to_thread(self._check, old, fetch)
            new = pipeline.bundle
            changed = new.encoder_id != old.encoder_id
            result = pb.Changeover(
                old_bundle_id=old.id, new_bundle_id=new.id, encoders_changed=changed
            )
            if new.id == old.id:
                return result
            streams = [s for s in self._ingest.streams.values() if s.receiver in pipeline.index]
            streams = streams if changed else []
            problems = await asyncio.gather(*(stream.offer(new) for stream in streams))
            for stream, problem in zip(streams, problems, strict=True):
                if problem:
                    raise CirlocError(f"receiver {stream.receiver} refuses the bundle: {problem}")
            await asyncio.to_thread(self._state.save_change, old, new)
            engine.use(pipeline)
            clock = engine.clock
            at = clock.at(time.monotonic_ns() + NOTICE_NS) & engine.base.mask if clock else None
            for stream in streams:
                stream.switch(new.encoder_id, at)
            log.info("changing from bundle %s to %s", old.id, new.id)
            if changed:
                await asyncio.sleep(OVERLAP_S)
                engine.retire(old.encoder_id)
                for stream in self._ingest.streams.values():
                    if stream.receiver not in pipeline.index:
                        stream.end("the receiver is not in the new bundle")
            return result

    def _check(self, old: Bundle, fetch: Callable[[], Bundle]) -> Pipeline:
        new = fetch()
        wire.require_same_site(old.manifest, new.manifest)
        for name in new.manifest.files():
            new.file(name)
        _ = new.id, new.encoder_id  # cached here, off the thread that fuses
        return load(new, self._state)
