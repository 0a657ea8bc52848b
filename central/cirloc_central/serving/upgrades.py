"""Changes a running site over to another bundle, or to an edited site file."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator

import grpc
import numpy as np

from cirloc_central.changes.newcomers import calibrated
from cirloc_central.changes.succession import successor
from cirloc_central.changes.summary import describe
from cirloc_central.engine import CHANGEOVER_NS, Engine
from cirloc_central.locating.pipeline import Pipeline
from cirloc_central.serving.access import Access, Context
from cirloc_central.serving.state import State
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared import wire
from cirloc_shared.bundle import Bundle, Manifest
from cirloc_shared.columns import Bursts
from cirloc_shared.errors import CirlocError
from cirloc_shared.status import Alarm

log = logging.getLogger(__name__)

POLL_S = 0.02
NEWCOMERS_S = 3.0
UNHEARD_S = 30.0

Fetch = Callable[[Bundle], tuple[Bundle, list[str]]]
"""From the bundle in use to the next one, and the keys of the site that are kept for it."""


def load(bundle: Bundle, state: State) -> Pipeline:
    pipeline = Pipeline(bundle)
    pipeline.drift.drift_m = np.array(state.drift_m(bundle))
    return pipeline


class Upgrades:
    def __init__(self, engine: Engine, state: State, access: Access) -> None:
        self.changing = asyncio.Lock()  # whoever holds it may write the state
        self._engine, self._state, self._access = engine, state, access
        self._changed_s = time.monotonic()

    async def Upgrade(self, request: pb.BundleFiles, context: Context) -> pb.Changeover:
        def fetch(old: Bundle) -> tuple[Bundle, list[str]]:
            given = wire.unpack_bundle(request)
            wire.require_same_site(old.manifest, given.manifest)
            return successor(old, given)

        return await self._serve(fetch, False, context)

    async def Rollback(self, _: pb.Empty, context: Context) -> pb.Changeover:
        return await self._serve(lambda _: (self._state.before_upgrade(), []), True, context)

    async def calibrate_newcomers(self) -> None:
        """Amend the bundle whenever added or moved receivers or reference tags are measured."""
        heard_s = 0.0
        while True:
            await asyncio.sleep(NEWCOMERS_S)
            async with self.changing:
                running = self._engine.current
                sample = running.newcomers.take()
                heard_s = 0.0 if sample is None else heard_s + NEWCOMERS_S
                if sample is not None:
                    await self._amend(running, sample, heard_s)

    def alarms(self) -> Iterator[Alarm]:
        if time.monotonic() > self._changed_s + UNHEARD_S:
            for tag in self._engine.current.manifest.calibration.pending_tags:
                message = f"reference tag {tag} has not been heard since it was added or moved"
                yield Alarm("reference tag", str(tag), message)

    async def _amend(self, running: Pipeline, sample: Bursts, heard_s: float) -> None:
        drift_m = running.drift.drift_m * (running.clocks is None)  # free clocks take it in
        new = await asyncio.to_thread(calibrated, running.bundle, sample, drift_m, heard_s)
        if new is not running.bundle:
            pipeline = await asyncio.to_thread(self._loaded, new)
            await asyncio.to_thread(self._state.save_amendment, running.bundle, new)
            self._use(pipeline)

    async def _serve(self, fetch: Fetch, rollback: bool, context: Context) -> pb.Changeover:
        await self._access.require(context, "admin")
        try:
            # A caller that hangs up must not leave the site half way.
            return await asyncio.shield(self._change(fetch, rollback))
        except (CirlocError, OSError) as error:
            log.warning("the bundle stays as it is: %s", error)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"nothing changed: {error}")

    async def _change(self, fetch: Fetch, rollback: bool) -> pb.Changeover:
        async with self.changing:
            old = self._engine.current.bundle
            new, kept = await asyncio.to_thread(fetch, old)
            pipeline = await asyncio.to_thread(self._loaded, new)
            wire.require_same_site(old.manifest, new.manifest)
            changed = new.encoder_id != old.encoder_id
            result = pb.Changeover(
                old_bundle_id=old.id,
                new_bundle_id=new.id,
                encoders_changed=changed,
                changes=await asyncio.to_thread(describe, old.manifest, new.manifest, kept),
            )
            if new.id == old.id:
                await asyncio.to_thread(self._state.confirm, new)
                return result
            self._require_receivers(old.manifest, new.manifest)
            await self._require_consent(new)
            await asyncio.to_thread(self._state.save_change, old, new, rollback)
            self._use(pipeline)
            if changed:
                await asyncio.sleep(CHANGEOVER_NS * 1e-9)
            return result

    def _loaded(self, new: Bundle) -> Pipeline:
        for name in new.manifest.files():
            new.file(name)
        _ = new.id, new.encoder_id  # cached here, off the thread that fuses
        return Pipeline(new)

    def _require_receivers(self, old: Manifest, new: Manifest) -> None:
        connected = {session.receiver for session in self._engine.sessions.values()}
        before, after = (
            len(connected & set(each.site.names) - set(each.calibration.pending_receivers))
            for each in (old, new)
        )
        if old.head != "none" and before >= old.min_receivers and after < new.min_receivers:
            raise CirlocError(
                f"positions would stop: they need {new.min_receivers} receivers, and only {after} "
                "of those that are connected would stay in use"
            )

    async def _require_consent(self, new: Bundle) -> None:
        asked = self._engine.propose(new, time.monotonic_ns())
        while any(each.verdict is None and each.ended is None for each in asked):
            await asyncio.sleep(POLL_S)
        for each in asked:
            if each.verdict:
                raise CirlocError(f"receiver {each.receiver} refuses the bundle: {each.verdict}")

    def _use(self, pipeline: Pipeline) -> None:
        running, old, new = self._engine.current, self._engine.current.bundle, pipeline.bundle
        pipeline.drift.drift_m = np.array(self._state.drift_m(new))
        same_heights = old.manifest.site.z_range_m == new.manifest.site.z_range_m
        if old.model_id == new.model_id and same_heights:
            pipeline.tracker = running.tracker
        self._engine.use(pipeline, time.monotonic_ns())
        self._changed_s = time.monotonic()
        log.info("changing from bundle %s to %s", old.id, new.id)
