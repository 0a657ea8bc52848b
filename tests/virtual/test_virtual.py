"""Random sites, known faults, and proof that the checks notice when the cure is taken out."""

from unittest.mock import patch

import numpy as np
import pytest

from cirloc_central.joining.assembler import Assembler
from cirloc_central.joining.memory import Memory
from cirloc_central.joining.progress import Progress
from cirloc_central.joining.spans import Spans
from cirloc_central.joining.timeline import Stamp, Timeline
from cirloc_central.session import Session
from cirloc_edge import batcher
from cirloc_shared import epochs, wire
from cirloc_shared.timebase import TimeBase, unwrap
from tests.virtual.plan import DW1000, Fault, Plan, draw
from tests.virtual.site import simulate

ALL = tuple(range(6))
SEEDS, A_TEST = 300, 20


@pytest.mark.parametrize("first", range(0, SEEDS, A_TEST))
def test_random_faults(first):
    for seed in range(first, first + A_TEST):
        try:
            simulate(draw(seed))
        except Exception as error:
            error.add_note(f"replay it with: make seeds ARGS='--seed {seed}'")
            raise


def test_a_seed_always_runs_alike():
    runs = [simulate(draw(7)).publications for _ in range(2)]
    first, second = ([(b, p.at_s, p.utc_error_s) for b in r for p in r[b]] for r in runs)
    assert first == second != []


def plan(*faults, **settings):
    return Plan(faults=faults, **settings)


PLANS = {
    "5 of 9 stall": plan(Fault("stall", 2, 1.5, ALL[:5]), receivers=9, deadline=0.15),
    "8 of 12 stall": plan(Fault("stall", 2, 1.5, tuple(range(8))), receivers=12),
    "8 of 12 old agents stall": plan(
        Fault("stall", 2, 1.5, tuple(range(8))), receivers=12, untimed=tuple(range(12))
    ),
    "4 of 6 stall": plan(Fault("stall", 2, 3, ALL[:4], variant="both")),
    "reconnects in turn": plan(*(Fault("cut", 2, 2 + 0.2 * r, (r,)) for r in ALL)),
    "wild watermarks": plan(Fault("wild watermark", 2, 0.15, ALL[:3], 0.5)),
    "all watermarks wild": plan(Fault("wild watermark", 2, 0.15, ALL, 0.5)),
    "frozen server": plan(Fault("server freeze", 2, 1.5)),
    "starved server": plan(Fault("starvation", 2, 4)),
    "outage after a reset": plan(Fault("reset", 1, size=-3600), Fault("server crash", 4, 2)),
    "reset in an outage": plan(Fault("server crash", 2, 4), Fault("reset", 4, size=-3600)),
    "a start amid wild watermarks": plan(
        Fault("agent crash", 1, 1, ALL), Fault("wild watermark", 1.9, 0.6, ALL, 0.5)
    ),
    "the same counters again": plan(Fault("reset", 4, size=-2)),
    "no tag for most of a wrap": plan(
        Fault("server crash", 2, 14), Fault("no tags", 3, 10), radio=DW1000, seconds=18, period=0.2
    ),
    "crash": plan(Fault("stall", 1, 2.5, ALL, variant="down"), Fault("server crash", 3.4, 1)),
    "full disk": plan(Fault("full disk", 2, 3)),
    "stall in overload": plan(
        Fault("overload", 1, 6), Fault("stall", 4, 1.5, ALL[:3]), tags=30, blink=0.1
    ),
    "overload": plan(Fault("overload", 1, 6), tags=30, blink=0.1),
}
ALL_WILD = ("all watermarks wild", "a start amid wild watermarks")


def first_publications(witness):
    return [each[0] for each in witness.publications.values()]


@pytest.mark.parametrize("name", PLANS)
def test_a_known_fault(name):
    witness = simulate(PLANS[name])
    assert len(witness.publications) > 50
    assert witness.raised - {"offline", "silent"} == ({"overload"} if "overload" in name else set())
    if not PLANS[name].of_kind("reset") and name not in ALL_WILD:
        assert max(abs(each.utc_error_s) for each in first_publications(witness)) < 0.01
    if name == "overload":
        assert witness.dropped["overload"] > 0 == witness.dropped["already fused"]


def test_a_new_server_whose_one_agent_has_no_backlog_still_waits_for_the_others():
    quiet, cut = Fault("silent fpga", 1, 3, (0,)), Fault("cut", 2, 10, ALL[1:])
    witness = simulate(plan(quiet, cut, Fault("server crash", 2.5, 0.5), seconds=12))
    assert sum(each.late and each.used[0] for each in first_publications(witness)) > 100


@pytest.mark.parametrize("delay_s", [0.2, 0.3, 0.6])
def test_datagrams_that_are_held_up_at_all_receivers_are_in_doubt_but_not_lost(delay_s):
    faults = [Fault("late datagrams", start, delay_s + 0.25, ALL, delay_s) for start in (2, 4, 6)]
    witness = simulate(plan(*faults, tags=20))
    assert any(each.in_doubt for each in first_publications(witness))


def test_no_burst_waits_for_a_dead_agent_but_the_first():
    witness = simulate(plan(Fault("agent crash", 2, 6, ALL[:2]), deadline=0.5, period=0.05))
    waits_s = {
        t: p[0].at_s - t for b, p in witness.publications.items() if (t := witness.time_s(b))
    }
    assert max(wait for t, wait in waits_s.items() if 2 < t < 2.3) > 0.5
    assert np.percentile([wait for t, wait in waits_s.items() if 3 < t < 7], 95) < 0.1


def test_a_wild_clock_raises_an_alarm_and_is_not_waited_for():
    witness = simulate(plan(Fault("wild clock", 1, 7, (0,), 40), deadline=0.5, period=0.05))
    waits_s = [p[0].at_s - witness.time_s(b) for b, p in witness.publications.items()]
    assert "wild clock" in witness.raised
    assert np.median(waits_s) < 0.1


def test_an_agent_that_does_not_answer_an_offer_holds_up_no_greeting():
    faults = Fault("stall", 1, 7, (0,)), Fault("upgrade", 1.5), Fault("cut", 2, 0.1, ALL[1:])
    witness = simulate(plan(*faults))
    soon = [p[0] for b, p in witness.publications.items() if 3 < witness.time_s(b) < 5]
    assert sum(not each.late for each in soon) > 30


def timed_on_arrival(_, batch, now_ns):
    return Stamp(batch.watermark, now_ns - batch.age_us * 1000, False)


def backlog_on_the_present_clock(place):
    def placed(timeline, receiver, stamp, live, now_ns):
        clock = timeline.radio_clock(stamp.when_ns)
        if clock and not live:
            stamp = stamp._replace(when_ns=clock.when_ns(clock.unwrap(stamp.counter, now_ns)))
        return place(timeline, receiver, stamp, live, now_ns)

    return placed


def earliest_clock_wins(timeline, *_):
    timeline._site = min(timeline._clocks, key=lambda clock: clock.origin_ns)


def spanning_any_time(records, watermark):
    return not len(records) or np.ptp(records.t_cir) < wire.MAX_SPAN


def nearest_wrap(base, counter, watermark):
    return unwrap(counter, watermark, base.bits)


ON_ARRIVAL = [(Session, "_stamp", timed_on_arrival)]
NO_LOG = [(Memory, "repeats", lambda *_: ())]  # as after a stall that passed for a reset
NO_WAITING = [(Progress, "complete_until", lambda *_, **__: 2**61)]
NO_STEPS = [(epochs, "STEP_NS", 10**9)]  # an agent believes every watermark
PUT_BACK = [
    ("5 of 9 stall", ON_ARRIVAL + NO_LOG, "twice by one run"),
    ("8 of 12 stall", ON_ARRIVAL + NO_LOG, "twice by one run"),
    ("frozen server", ON_ARRIVAL, "UTC|doubt"),
    ("starved server", ON_ARRIVAL, "UTC|doubt"),
    ("4 of 6 stall", NO_WAITING, "lost|part of its records"),
    ("reconnects in turn", NO_WAITING, "lost|part of its records"),
    ("wild watermarks", [*NO_STEPS, (Timeline, "_elect", earliest_clock_wins)], "UTC"),
    ("all watermarks wild", NO_STEPS, "UTC"),
    ("a start amid wild watermarks", [(batcher, "FIRST_EPOCH", -1)], "UTC"),
    (
        "reset in an outage",
        [(Timeline, "place", backlog_on_the_present_clock(Timeline.place))],
        "UTC",
    ),
    (
        "no tag for most of a wrap",
        [(wire, "fits", spanning_any_time), (TimeBase, "unwrap_before", nearest_wrap)],
        "UTC|lost|part of its records",
    ),
    (
        "crash",
        [(Memory, "__init__", lambda m, base, ns, _, f=Memory.__init__: f(m, base, ns))],
        "twice in the history",
    ),
    (
        "full disk",
        [(Assembler, "settle", lambda a, _, f=Assembler.settle: f(a, None))],
        "acknowledged, not stored",
    ),
    ("stall in overload", [(Spans, "add", lambda *_: None)], "part of its records"),
]


@pytest.mark.parametrize(("name", "changes", "complaint"), PUT_BACK, ids=[p[0] for p in PUT_BACK])
def test_the_checks_find_a_fault_that_is_put_back(name, changes, complaint, request):
    for change in changes:
        request.addfinalizer((patcher := patch.object(*change)).stop)
        patcher.start()
    with pytest.raises(AssertionError, match=complaint):
        simulate(PLANS[name])
