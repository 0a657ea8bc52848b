"""The map in Chromium."""

import base64
import io
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from cirloc_central.address_book import AddressBook
from cirloc_central.outputs.api import Api
from cirloc_central.outputs.history import History
from cirloc_central.outputs.map import LiveMap
from cirloc_deploy.hosts.certificates import issue
from cirloc_shared.address import Address
from cirloc_shared.areas import Floor, Zone
from cirloc_shared.site import Receiver, Tag
from cirloc_shared.status import Alarm
from tests.browser import PHONE
from tests.faults.proxy import Proxy
from tests.map_page import MapPage
from tests.outputs import MANIFEST, MARKUP, SITE, STATUS, UTC_NS, events, positions, store, until
from tests.zones import track

MIDDLE = [15, 10, 1]  # of the site


@pytest.fixture
def serve():
    """Starts a map that already knows of a tag at each of `places`, with ids from 1."""
    with ExitStack() as stack:

        def serve(places, manifest=MANIFEST, status=STATUS, port=0, **options):
            current = manifest if callable(manifest) else lambda: manifest
            output = LiveMap(Address("127.0.0.1", port), current, lambda: status, **options)
            output.publish(positions(range(1, len(places) + 1), at=places), current())
            return stack.enter_context(closing(output))

        yield serve


def with_site(**changes):
    return replace(MANIFEST, site=replace(SITE, **changes))


def test_it_shows_the_site_and_follows_the_server(serve, visit):
    book, manifests = AddressBook(SITE), [MANIFEST]
    output = serve([[25, 18, 1]], lambda: manifests[-1], book=book)
    output.publish(replace(positions([7], at=MIDDLE), z_radius_m=np.ones(1)), MANIFEST)
    output.publish(positions([7], at=[0, 0, 0], late=True), MANIFEST)
    page = MapPage(visit, output.url)  # only now: the places were kept while nobody looked
    expect(page["#up"]).to_have_text("2 of 3")
    expect(page["#alarms"]).to_have_text(f"receiver {MARKUP} is offline")
    cells = [MARKUP, "ok", "200", "99", "61.3", "2.0", "5", "2.50", "0.0"]
    expect(page["#receivers tr:last-child td"]).to_have_text(cells)
    right, down = page.wait_for_dots(2).sum(axis=0) - 2 * page.middle()
    assert page.has_dot_at(page.middle())
    assert right > 100
    assert down / right == pytest.approx(-0.8, abs=0.01)
    page.floor.hover()
    until(lambda: "(15.00, 10.00, 1.00) ± 0.13 m, z ± 1.00 m" in page.labels())
    book.learn(["0x0007"], 0)
    until(lambda: any(label.startswith("0x0007") for label in page.labels()))
    manifests.append(with_site(name="new"))  # it shows also while no tag is heard
    expect(page["#site"]).to_have_text("new")
    output.publish(positions(range(144)), MANIFEST)
    expect(page["#tags"]).to_have_text("144")
    expect(page["#timeline"]).to_be_hidden()
    output.close()
    expect(page["#link"]).to_have_text("no connection")
    serve([MIDDLE], port=output.address.port)
    expect(page["#link"]).to_have_text("live")
    page.wait_for_dots(1)


def test_fingers_pinch_and_tap_on_a_phone(serve, visit):
    page = MapPage(visit, serve([MIDDLE, [18, 10, 1]]).url, **PHONE)
    apart_px = np.ptp(page.wait_for_dots(2)[:, 0])
    touch = page.page.context.new_cdp_session(page.page)
    for kind, reach_px in (("touchStart", 30), ("touchMove", 60), ("touchMove", 90)):
        points = [page.on_screen(page.middle() + np.array([s * reach_px, 0])) for s in (-1, 1)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    second = page.middle() + np.array([3 * apart_px, 0])
    until(lambda: page.has_dot_at(second))
    assert page.has_dot_at(page.middle())
    expect(page["#card"]).to_be_hidden()
    page.page.touchscreen.tap(**page.on_screen(second + 12))
    expect(page["#facts"]).to_contain_text("18.00, 10.00 ± 0.13 m")
    assert page.page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_tag_is_found_among_its_like_and_followed(serve, visit):
    manifest = with_site(tags=tuple(Tag(i, f"forklift-{i}") for i in range(1, 25)))
    output = serve([[i, 2, 1] for i in range(1, 25)], manifest)
    page = MapPage(visit, output.url)
    page.wait_for_dots(24)
    page.floor.hover()
    page.page.mouse.wheel(0, -1500)
    page.wait_for_dots(0)
    page["#find"].fill("forklift")
    expect(page["#matches p"]).to_have_text("and 16 more")
    page["#find"].fill("crane")
    expect(page["#matches"]).to_have_text("No tag, zone or receiver matches.")
    page["#find"].fill("Forklift-1")
    expect(page["#matches button"]).to_have_count(1)
    expect(page["#pinned"]).to_have_text("forklift-1")
    until(lambda: page.has_dot_at(page.middle()))
    output.publish(positions([1], at=[28, 19, 1]), manifest)
    expect(page["#facts"]).to_contain_text("28.00, 19.00")
    assert page.dots() == pytest.approx(page.middle()[None], abs=1)


def test_the_nearest_tag_of_a_cluster_is_named_and_pinned(serve, visit):
    names = [*(f"pallet-{i}" for i in range(1, 7)), "מלגזה"]
    manifest = with_site(tags=tuple(Tag(i + 1, name) for i, name in enumerate(names)))
    page = MapPage(visit, serve([[15 + i / 20, 10, 1] for i in range(7)], manifest).url)
    beside = page.on_screen(page.wait_for_dots(7).max(axis=0) + np.array([3, 0]))
    page.page.mouse.move(**beside)
    # On a line of their own, the numbers cannot be reversed by a name that runs to the left.
    until(lambda: "(15.30, 10.00, 1.00) ± 0.13 m" in page.labels())
    corners = np.array(list(page.labels().values()))
    near = (np.abs(corners - corners[:, None]) < [25, 9]).all(axis=2)
    assert near.sum() == len(corners)
    page.page.mouse.click(**beside)
    page.page.mouse.move(0, 0)
    expect(page["#pinned"]).to_have_text("מלגזה")
    expect(page["#facts td + td"].first).to_have_text("15.30, 10.00 ± 0.13 m")


def test_long_names_many_alarms_and_silence_are_plain_to_see(serve, visit):
    names = [f"{'north-hall-' * 5}column-{i}" for i in range(3)]
    manifest = with_site(receivers=tuple(Receiver(n, (i, i * i, 3)) for i, n in enumerate(names)))
    silent = replace(STATUS.receivers[0], state="silent", records_per_s=0.0, heard_share=1.0)
    status = replace(
        STATUS,
        positions_per_s=0.0,
        receivers=tuple(replace(silent, name=name) for name in names),
        alarms=tuple(Alarm("silent", str(i), f"alarm {i}") for i in range(9)),
    )
    page = MapPage(visit, serve([MIDDLE], manifest, status).url, **PHONE)
    expect(page["#receivers .name"]).to_have_text(names)
    cut = "(cells) => cells.some((cell) => cell.scrollWidth > cell.clientWidth)"
    assert not page["#receivers td"].evaluate_all(cut)
    expect(page["#receivers td:nth-child(4)"]).to_have_text(["stale"] * 3)
    expect(page["#warning"]).to_contain_text("No receiver is working")
    expect(page["#latency"]).not_to_contain_text("ms")
    expect(page["#alarm-count"]).to_have_text("9")
    expect(page["#alarm-count"]).to_be_in_viewport()
    expect(page["#alarms tr"]).to_have_count(9)


def test_a_cut_network_is_shown_and_outlived(serve, visit):
    output = serve([MIDDLE])
    with closing(Proxy(output.address)) as proxy:
        page = MapPage(visit, f"http://{proxy.address}/")
        page.wait_for_dots(1)
        with proxy.stalled():
            expect(page["#warning"]).to_contain_text("No connection to the server since")
            until(lambda: any(label.endswith("s ago") for label in page.labels()))
            output.publish(positions([2]), MANIFEST)
        expect(page["#link"]).to_have_text("live")
        expect(page["#warning"]).to_be_hidden()
        page.wait_for_dots(2)


def test_it_works_over_tls_with_a_password(serve, visit, tmp_path):
    issue(SITE, tmp_path / "certs")
    (tmp_path / "password").write_text("a long enough phrase\n")
    output = serve([MIDDLE], tls=tmp_path / "certs/server", password_file=tmp_path / "password")
    assert output.url.startswith("https:")
    credentials = {"username": "me", "password": "a long enough phrase"}
    # test_map.py checks the certificate against the site's authority.
    page = MapPage(visit, output.url, http_credentials=credentials, ignore_https_errors=True)
    page.wait_for_dots(1)


def png_plan():
    image, file = Image.new("RGB", (400, 400), "black"), io.BytesIO()
    image.paste("red", (0, 0, 200, 200))
    image.save(file, "PNG")
    return file.getvalue()


SVG_PLAN = b"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 40 40" onload="top.ran = 1">
<script>top.ran = 1</script>
<rect width="40" height="40"/><rect width="20" height="20" style="fill: red"/></svg>"""


@pytest.mark.parametrize(("file", "plan"), [("a.png", png_plan()), ("a.SVG", SVG_PLAN)], ids="12")
def test_a_plan_lies_at_its_corners_and_runs_no_script(serve, visit, file, plan):
    """The square plan is stretched over the site. Tags mark the corners of its red quarter."""
    manifest = with_site(floors=(Floor("ground", None, file, ((0, 0), (30, 20))),))
    manifest = replace(manifest, plans={file: base64.b64encode(plan).decode()})
    output = serve([[0, 20, 1], MIDDLE], manifest)
    page = MapPage(visit, output.url)
    corners = np.sort(page.wait_for_dots(2), axis=0)

    def red_box():
        shot = Image.open(io.BytesIO(page["#stage"].screenshot())).convert("RGB")
        red, green, _ = np.asarray(shot, int).T
        pixels = np.argwhere((red > 90) & (green < 40))
        return len(pixels) and [pixels.min(axis=0), pixels.max(axis=0)]

    assert np.array(until(red_box)) == pytest.approx(corners, abs=3)
    assert page.page.evaluate("window.ran") is None
    page.page.goto(page["#plans img"].get_attribute("src"))
    assert page.page.evaluate("window.ran") is None
    assert page.page.request.get(f"{output.url}plans/1/a.png").status == 404


def test_floors_zones_and_events(serve, visit):
    square = ((5, 5), (25, 5), (25, 15), (5, 15))
    manifest = with_site(
        floors=(Floor("ground", (0, 4)), Floor("mezzanine", (4, 8))),
        zones=(Zone(MARKUP, square, (0, 4)), Zone("office", square[:3], (4, 8))),
    )
    output = serve([MIDDLE, [20, 8, 5]], manifest, occupants=lambda: {MARKUP: 1})
    lately = events([1, 2], "enter lost", "- -", time.time_ns() - UTC_NS)
    output.publish_events(replace(lately, zone=np.array([MARKUP, ""], object)), manifest)
    page = MapPage(visit, output.url)
    page.wait_for_dots(2)
    page["#floors"].select_option("ground")
    assert page.wait_for_dots(1)[0] == pytest.approx(page.middle())
    assert {f"{MARKUP} (1)", "office"} & set(page.labels("#ground")) == {f"{MARKUP} (1)"}
    page["[value=zones]"].check()
    expect(page["#zones td"]).to_have_text([MARKUP, "1", "office", "0"])
    page["[value=events]"].check()
    expect(page["#events td + td"]).to_have_text(["2", "lost", "", "forklift", "enter", MARKUP])
    page["#events tr"].first.click()
    expect(page["#floors"]).to_have_value("mezzanine")
    page["#unpin"].click()
    output.forget(2)
    page.wait_for_dots(0)
    expect(page["#events td + td"]).to_have_text(["forklift", "enter", MARKUP])


def test_a_stored_time_is_played_back_and_has_a_heat_map(serve, visit, tmp_path):
    """From 08:00 UTC, tag 1 goes 0.1 m a second along y = 10 for 200 s. Tag 2 stays 50 s."""
    with closing(History(tmp_path / "history")) as history:
        history.publish_events(events([2], "lost", "-", 60 * 10**9), MANIFEST)
        walk = track([[5 + second / 10, 10, 1] for second in range(200)], period_s=1)
        store(history, walk, track([[20.2, 3.2, 1]] * 51, tag=2, period_s=1))
    api = Api(lambda: SITE, AddressBook(SITE), None, tmp_path / "history")  # with no zones
    page = MapPage(visit, serve([[1, 1, 1]], api=api).url, timezone_id="Asia/Kolkata")
    page["#find"].fill("forklift")
    page["#time"].fill("2027-01-15T13:31:41")
    expect(page["#facts"]).to_contain_text("15.00, 10.00")
    page["#find"].clear()
    until(lambda: "2  51 s ago" in page.labels())
    expect(page["#events td + td"]).to_have_text(["2", "lost", ""])
    page["#slider"].fill("20")
    expect(page["#events tr"]).to_have_count(0)
    expect(page["#shown"]).to_contain_text("13:30:20")

    page["#heat"].click()
    expect(page["#heat-top"]).to_have_text("50 s or more")
    page["#find"].fill("forklift")
    expect(page["#heat-top"]).to_have_text("5 s or more")
    red = "(canvas, at) => canvas.getContext('2d').getImageData(...at, 1, 1).data[0]"
    aside = np.array([5, -5])  # from the grid's lines, into a cell of the path
    until(lambda: page["#ground"].evaluate(red, (page.middle() + aside).tolist()) > 200)

    expect(page["#facts"]).to_contain_text("6.90, 10.00")
    page["#speed"].select_option("600")
    page["#play"].click()
    expect(page["#facts"]).to_contain_text("24.90, 10.00")
    expect(page["#play"]).to_have_text("Play")
    page["#live"].click()
    expect(page["#facts"]).to_contain_text("1.00, 1.00")
