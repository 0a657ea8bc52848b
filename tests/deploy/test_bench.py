"""What the bench counts and checks. How fast the site is, only the bench itself can say."""

import json

from cirloc_central.client import Client
from cirloc_deploy.rehearsal.bench.central import Load
from cirloc_deploy.rehearsal.bench.run import highest_rate
from cirloc_deploy.rehearsal.bench.traffic import Pool
from cirloc_shared.bundle import Bundle
from cirloc_shared.recording import Recording
from tests.support import succeed


def test_a_plant_loses_nothing_and_gives_the_positions_of_locate():
    options = ("--receivers", 40, "--rate", 2000, "--tags", 400, "--seconds", 2, "--json")
    figures = json.loads(succeed("cirloc", "bench", *options))
    assert figures["central_lost"] == 0
    assert figures["central_median_off_m"] < 0.02
    assert figures["central_wrong"] < 40  # of 4,000; a busy host makes a few miss a link
    assert 14 < figures["wire_bytes_per_record"] < 25
    assert figures["site_p99_ms"] is None


def test_wrong_and_lost_positions_are_counted(local, bundle, recording):
    with Recording(recording) as source:
        pool = Pool.of(loaded := Bundle.read(bundle), source)
    pool.fixes.position[::2] += 100
    pool.bursts.heard[1::4, 2:] = False  # too few, though `pool.fixes` has them located
    server = local.start_server()
    figures = Load(loaded, pool, 1000, 50).measure(server, 2)
    assert figures.central_wrong > 950
    assert figures.central_lost > 450
    dropped = Client(server.address).status()[0].books.dropped
    assert dropped["reference tag"] > 0 < dropped["too few receivers"]


def test_the_highest_rate_is_one_that_was_sustained():
    def sustains(rate_hz):
        return rate_hz < 200

    assert 200 / 1.3 < highest_rate(sustains, 100, True, 6) < 200
    assert 200 / 1.3 < highest_rate(sustains, 400, False, 6) < 200
    assert highest_rate(sustains, 4000, False, 6) is None
