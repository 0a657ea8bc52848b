"""Events from real agents and two real servers, one of which is killed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count, pairwise, product

import numpy as np
import pytest

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.processes import LocalSite, wait_until
from cirloc_deploy.rehearsal.replay import Fpgas, Take
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError
from cirloc_shared.recording import Recording
from cirloc_shared.site import Group, Tag
from cirloc_training.calibration import calibrate
from cirloc_training.simulator import Scene, Track, simulate
from tests.outputs import MANIFEST
from tests.support import free_port, succeed
from tests.zones import box

SCENE = Scene(receiver_count=4, obstacles=(), track=Track(bursts=400, tags=1))
WEST, EAST, BLINK_S = 0, 1, 0.05


class Tags:
    """They blink at the `places` that the test gives them: the survey's far west or far east."""

    def __init__(self, recording):
        self.rows = np.argsort(recording.truth()[:, 0])[[0, -1]]
        self.truth, self._bursts = recording.truth()[self.rows], next(recording.chunks())[1]
        self.places, self.blinks, self.stop = {}, 0, threading.Event()

    def takes(self):
        for self.blinks in count():
            if self.stop.is_set():
                return
            places = {99: WEST} | self.places  # so that there is always something to send
            rows = self.rows[list(places.values())]
            due_s = self.blinks * BLINK_S + 1e-3 * np.arange(len(rows))
            yield Take(due_s, rows, np.array(list(places), np.uint32), self._bursts[rows])

    def stay(self, places):
        self.places, until = places, self.blinks + 40
        wait_until(lambda: self.blinks > until, 60, "the blinks")


def bundle_with_zones(folder, recording, tags):
    middle_m = tags.truth[:, 0].mean()
    site = replace(
        SCENE.site,
        zones=(box("west", middle_m - 200, -100, 200), box("east", middle_m, -100, 200)),
        tags=(Tag(1, "forklift", group="carts"), Tag(2, group="carts"), Tag(3, group="visitors")),
        groups=(Group("visitors", lost_after_s=1), Group("carts", lost_after_s=1000)),
    )
    manifest = replace(MANIFEST, site=site, calibration=calibrate([recording]))
    folder.mkdir()
    Bundle(replace(manifest, height_m=float(tags.truth[0, 2])), {}).write(folder)
    return folder


@pytest.mark.faults
def test_no_event_is_missed_or_repeated_by_a_crash_or_a_reader_that_was_away(tmp_path):
    simulate(SCENE, tmp_path / "hall.h5")
    with ExitStack() as stack:
        recording = stack.enter_context(Recording(tmp_path / "hall.h5"))
        tags, got = Tags(recording), []
        bundle = bundle_with_zones(tmp_path / "bundle", recording, tags)
        local = stack.enter_context(LocalSite(bundle, tmp_path))

        def start(shard, port):
            own = tmp_path / str(shard)
            options = ("--state", own / "state", "--history", own / "history")
            return local.start_server("--listen", port, "--deadline-ms", 500, *options)

        def wait_for(tag, *wanted):
            """In this order. A track that leaps across the hall may give other events between."""

            def have_come():
                own = (f"{e.event} {e.zone or ''}".strip() for e in got if e.tag == tag)
                return all(word in own for word in wanted)

            wait_until(have_come, 60, f"{wanted} of tag {tag}")

        servers = [start(0, 0), start(1, port := free_port())]
        addresses = [server.address for server in servers]
        for name in local.site.names:
            central = (f"--central={address}" for address in addresses[1:])
            local.start_agent(name, "--central", addresses[0], *central, "--backlog-s", 50)
        fpgas = stack.enter_context(closing(Fpgas(local.site, local.targets())))
        client, pool = Client(*addresses), stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(tags.stop.set)
        subscription = stack.enter_context(client.events())
        pool.submit(lambda: [got.append(event) for event in subscription])
        pool.submit(fpgas.play, tags.takes())
        tags.places = {1: WEST, 2: WEST}
        wait_for(1, "enter west")
        wait_for(2, "enter west")

        servers[1].popen.kill()
        servers[1].wait()
        tags.stay({1: EAST, 2: EAST})
        tags.stay({1: WEST, 2: WEST})
        tags.places = {}  # or a slow host could tire of waiting for the backlog
        start(1, port)
        for tag in (1, 2):
            wait_for(tag, "enter west", "leave west", "enter east", "leave east", "enter west")

        tags.places = {3: EAST}
        wait_for(3, "enter east")
        tags.places = {}
        wait_for(3, "lost")
        tags.places = {3: EAST}
        wait_for(3, "lost", "found")

        first = next(event for event in got if event.tag == 1)
        later = [event for event in got[got.index(first) + 1 :] if event.tag in (1, 2)]
        options = ("--events", "--tag", "forklift", "--tag", 2, "--after", first.bookmark)
        printed = succeed("cirloc", "watch", *addresses, *options, "--count", len(later))
        lines = map(json.loads, printed.splitlines())
        again = {(int(e["id"]), e["event"], e["zone"], e["tag"], e["name"]) for e in lines}

        def since_first():
            rest = got[got.index(first) + 1 :]
            return {(e.id, e.event, e.zone, e.tag, e.name) for e in rest if e.tag in (1, 2)}

        assert len(again) == len(later)
        wait_until(lambda: again <= since_first(), 30, "the same events for both readers")
        with pytest.raises(CirlocError, match="neither a tag's name"):
            client.events(["nobody"])
        with pytest.raises(CirlocError, match="not an event's id"):
            client.events(after="noon")
    assert (len({event.id for event in got}), subscription.gaps) == (len(got), 0)
    assert first.name == "forklift"
    for tag, zone in product((1, 2), ("west", "east")):
        own = [event for event in got if (event.tag, event.zone) == (tag, zone)]
        assert all(a.event != b.event and a.utc_ns < b.utc_ns for a, b in pairwise(own))
    for log in tmp_path.glob("*.log"):
        assert "Traceback" not in log.read_text()
