"""Changes a running site over to another bundle."""

import asyncio
import logging
import time
from collections.abc import Callable

import grpc
import numpy as np

from cirloc_central.engine import CHANGEOVER_NS, Engine
from cirloc_central.locating.pipeline import Pipeline
from cirloc_central.serving.access import Access, Context
from cirloc_central.serving.state import State
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import wire
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError

log = logging.getLogger(__name__)

POLL_S = 0.02


def load(bundle: Bundle, state: State) -> Pipeline:
    pipeline = Pipeline(bundle)
    pipeline.drift.drift_m = np.array(state.drift_m(bundle))
    return pipeline


class Upgrades:
    def __init__(self, engine: Engine, state: State, access: Access) -> None:
        self.changing = asyncio.Lock()  # whoever holds it may write the state
        self._engine, self._state, self._access = engine, state, access

    async def Upgrade(self, request: pb.BundleFiles, context: Context) -> pb.Changeover:
        return await self._serve(lambda: wire.unpack_bundle(request), False, context)

    async def Rollback(self, _: pb.Empty, context: Context) -> pb.Changeover:
        return await self._serve(self._state.before_upgrade, True, context)

    async def _serve(
        self, fetch: Callable[[], Bundle], rollback: bool, context: Context
    ) -> pb.Changeover:
        await self._access.require(context, "admin")
        try:
            # A caller that hangs up must not leave the site half way.
            return await asyncio.shield(self._change(fetch, rollback))
        except (CirlocError, OSError) as error:
            log.warning("the bundle stays as it is: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"nothing changed: {error}")

    async def _change(self, fetch: Callable[[], Bundle], rollback: bool) -> pb.Changeover:
        engine = self._engine
        async with self.changing:
            old = engine.current.bundle
            pipeline = await asyncio.to_thread(self._check, old, fetch)
            new = pipeline.bundle
            changed = new.encoder_id != old.encoder_id
            result = pb.Changeover(
                old_bundle_id=old.id, new_bundle_id=new.id, encoders_changed=changed
            )
            if new.id == old.id:
                await asyncio.to_thread(self._state.confirm, new)
                return result
            asked = engine.propose(new, time.monotonic_ns())
            while any(each.verdict is None and each.ended is None for each in asked):
                await asyncio.sleep(POLL_S)
            for each in asked:
                if each.verdict:
                    raise CirlocError(
                        f"receiver {each.receiver} refuses the bundle: {each.verdict}"
                    )
            await asyncio.to_thread(self._state.save_change, old, new, rollback)
            engine.use(pipeline, time.monotonic_ns())
            log.info("changing from bundle %s to %s", old.id, new.id)
            if changed:
                await asyncio.sleep(CHANGEOVER_NS * 1e-9)
            return result

    def _check(self, old: Bundle, fetch: Callable[[], Bundle]) -> Pipeline:
        new = fetch()
        wire.require_same_site(old.manifest, new.manifest)
        for name in new.manifest.files():
            new.file(name)
        _ = new.id, new.encoder_id  # cached here, off the thread that fuses
        return load(new, self._state)
