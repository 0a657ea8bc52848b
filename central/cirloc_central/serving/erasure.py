"""Erases one tag from a running server: from its memory, its outputs and its history."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import grpc

from cirloc_central.engine import Engine
from cirloc_central.outputs import Output
from cirloc_central.serving.access import Access, Context
from cirloc_central.serving.zone_events import ZoneEvents
from cirloc_protos import cirloc_pb2 as pb
from cirloc_shared.errors import CirlocError

if TYPE_CHECKING:  # pyarrow is slow to import
    from cirloc_central.outputs.history import History

log = logging.getLogger(__name__)


class Erasure:
    def __init__(
        self,
        engine: Engine,
        events: ZoneEvents,
        outputs: Sequence[Output],
        history: "History | None",
        access: Access,
    ) -> None:
        self._engine, self._events, self._outputs = engine, events, outputs
        self._history, self._access = history, access

    async def Erase(self, request: pb.EraseRequest, context: Context) -> pb.Erased:
        await self._access.require(context, "admin")
        site = self._engine.current.manifest.site
        try:
            tag = site.tag_id(request.tag)
            self._engine.forget(tag)
            self._events.forget(tag)
            for output in self._outputs:
                output.forget(tag)
            erased = pb.Erased(tag=tag, in_site=any(each.id == tag for each in site.tags))
            if self._history:
                counts = await asyncio.wrap_future(self._history.erase(tag))
                erased.positions, erased.events = counts["positions"], counts["events"]
        except CirlocError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        log.info("a tag has been erased")  # the log should not say whose
        return erased
