"""The evaluation's page, on made-up results."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cirloc_shared.site import Receiver
from cirloc_training.evaluation.metrics import Metrics
from cirloc_training.evaluation.report import LINES, report
from cirloc_training.evaluation.results import Evaluation, Result
from tests.browser import PHONE
from tests.outputs import MARKUP, SITE

NAME = f"_models/$x^$/倉庫/{MARKUP}"
TRUTH = np.random.default_rng(0).uniform(2, 18, (500, 3))
ERRORS_M = np.r_[np.linspace(0, 0.3, 497), np.nan, 250, 12_345]
METRICS = Metrics(500, 0.998, 0.084, 0.071, 0.212, 0.301, 0.25, 0.951, 0.004, 0.5, 0.9)
RESULT = Result(NAME, METRICS, ERRORS_M, {}, 0, None, mae_by_lost_m={0: 0.08, 1: 0.2, 2: 900.0})
# Of each number in the table: on how many lines it stands, and whether it is on the page.
NUMBERS = """() => [...document.querySelectorAll("td + td")].map((cell) => {
  const range = document.createRange();
  range.selectNodeContents(cell);
  const [first, ...others] = range.getClientRects();
  return [1 + others.length, first.right <= document.documentElement.clientWidth];
})"""


def evaluation(receivers, *results):
    placed = (Receiver(f"r{i}", (20 * (i % 2), 5 * i, 3)) for i in range(receivers))
    site = replace(SITE, receivers=tuple(placed), obstacles=(((9, 9, 0), (4, 7, 2)),))
    return Evaluation(Path("walk.h5"), site, TRUTH, None, 0, 0.0, results)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    tracked = replace(RESULT, name="tracked", errors_m=ERRORS_M / 1000, mae_by_lost_m={})
    path.write_text(report(evaluation(6, replace(RESULT, tracked=tracked))), encoding="utf-8")
    return path.as_uri()


@pytest.mark.parametrize(
    ("media", "options"),
    [("screen", PHONE), ("print", {"viewport": {"width": 700, "height": 1000}})],
)
def test_numbers_are_whole_and_legends_are_coloured(visit, url, media, options):
    page = visit(url, **options)
    page.emulate_media(media=media)
    assert page.evaluate(NUMBERS) == [[1, True]] * 18
    assert page.locator("td").all_inner_texts()[:2] == [NAME, "0.084"]
    legend = page.locator("#legend_1").first
    assert legend.locator("text").all_text_contents() == [NAME, "tracked"]
    # A printer leaves out backgrounds, but not strokes and fills.
    assert legend.locator(f"path[style*='stroke: {LINES[0]}']").count() == 2
    assert page.locator("#receivers").first.locator("use").count() == 6


def test_far_errors_are_counted_and_not_drawn_as_nearer_ones(visit, url):
    page = visit(url)
    distribution, losses = page.locator("figure").all()[:2]
    assert "1,000" in losses.locator("text").all_text_contents()
    note = f"{NAME} is over 100 m off in 2 of 499 positions, by up to 12,345 m."
    assert distribution.locator(".note").all_inner_texts() == [note]


def test_a_chart_with_nothing_to_show_gives_the_reason():
    nowhere = replace(RESULT, errors_m=np.full(500, np.nan), mae_by_lost_m={})
    page = report(evaluation(4, nowhere))
    assert "No burst was located" in page
    assert "the site has 4" in page
    assert page.count("<svg") == 1
    assert "with no filter" in report(evaluation(5, nowhere))
