"""What happens in one run of the simulation. Times are seconds since its start."""

import random
from dataclasses import dataclass, field, replace

from cirloc_shared.site import Radio

LONG_WRAP = Radio(1e8, 1e8, 8)
DW1000 = Radio(998.4e6, 63.8976e9, 8, counter_bits=40)  # wraps in 17.2 s
SHORT_WRAP = Radio(1e8, 1e9, 8, counter_bits=32)  # wraps in 4.3 s

OF_THE_SERVER = ("server crash", "server freeze", "starvation")
OUTAGES = ("stall", "cut", "agent freeze", "agent crash", *OF_THE_SERVER)
OF_CLOCKS = ("reset", "wild watermark", "wild clock")
OTHERS = ("silent fpga", "no tags", "upgrade", "full disk", "overload")
OF_FREE_CLOCKS = ("restart", "lost beacons")
BEACONS = 3
"""With free clocks, so many reference tags follow the plan's other tags."""


@dataclass(frozen=True)
class Fault:
    """`size` is the step of a clock in seconds. `variant` picks among a kind's forms."""

    kind: str
    start: float
    length: float = 0.0
    receivers: tuple[int, ...] = ()
    size: float = 0.0
    variant: str = ""

    @property
    def end(self):
        return self.start + self.length


@dataclass(frozen=True)
class Plan:
    seed: int = 0
    radio: Radio = LONG_WRAP
    receivers: int = 6
    shards: int = 1
    seconds: float = 8.0  # of traffic
    period: float = 0.1  # between an agent's readings
    tags: int = 4
    blink: float = 0.2  # between a tag's bursts
    deadline: float = 0.02
    backlog: int = 30
    history: bool = True
    history_limit: int = 10**6  # positions that can wait for the disk
    held_bytes: int | None = None  # in the place of the server's own limit
    first_wrap: float = 2.0  # when the counter first wraps
    latency: float = 0.002  # of a message, at most
    untimed: tuple[int, ...] = ()  # receivers whose agents speak as those of release 0.1.0
    rests: bool = True  # whether agents rest between any two readings, or only without tags
    beacon: float = 0.2  # between a reference tag's bursts, if the clocks are free
    faults: tuple[Fault, ...] = field(default=())

    @property
    def free(self):
        return self.radio.clocks == "free"

    def of_kind(self, *kinds):
        return [fault for fault in self.faults if fault.kind in kinds]


def draw(seed):
    rng = random.Random(seed)
    long = rng.random() < 0.1  # outages of half a minute, in coarser steps
    receivers = rng.choice([4, 4, 5, 6, 6, 9] if not long else [4, 5, 6])
    plan = Plan(
        seed,
        radio=rng.choice([LONG_WRAP, DW1000, DW1000, SHORT_WRAP]),
        receivers=receivers,
        shards=1 + (rng.random() < 0.08),
        seconds=36.0 if long else 7.0,
        period=0.4 if long else rng.choice([0.1, 0.2, 0.2, 0.2]),
        tags=rng.choice([2, 4, 6]),
        blink=1.0 if long else rng.choice([0.1, 0.2, 0.5]),
        deadline=rng.choice([0.02, 0.02, 0.15, 1.0]),
        backlog=30 if long else rng.choice([2, 5, 30]),
        history=rng.random() < 0.8,
        history_limit=rng.choice([200, 10**6, 10**6]),
        first_wrap=rng.uniform(0.5, 6),
        latency=rng.choice([0.001, 0.004, 0.008]),
        rests=seed % 2 == 0,
    )
    kinds = [*OUTAGES, "stall", "cut", "server crash", *OF_CLOCKS, "reset", *OTHERS]
    faults = [f for _ in range(rng.randint(1, 4)) for f in _fault(rng, rng.choice(kinds), plan)]
    faults = [fault for fault in faults if not _unseen(fault, faults, plan)]
    if any(fault.kind == "server crash" for fault in faults):
        # A new server allows for a step of its wall clock, so it goes by the counters alone.
        faults = [replace(f, size=f.size * 1.001) if f.kind == "reset" else f for f in faults]
    faults = _noticeable(sorted(faults, key=lambda fault: fault.start), plan)
    plan = replace(plan, faults=tuple(faults))
    if plan.of_kind("overload") and rng.random() < 0.3:
        plan = replace(plan, held_bytes=20_000)
    # For agents of release 0.1.0, only the server can tell a delay from a step, and only so far.
    plain = not (long or plan.radio is SHORT_WRAP or plan.of_kind(*OF_CLOCKS, "agent freeze"))
    if plain and not plan.of_kind("silent fpga") and rng.random() < 0.25:
        plan = replace(plan, untimed=tuple(rng.sample(range(receivers), rng.randint(1, receivers))))
    return plan


def draw_free(seed):
    """The same site on free clocks, whose receivers restart and lose beacons."""
    rng, plan = random.Random(seed), draw(seed)
    faults = [fault for fault in plan.faults if fault.kind not in OF_CLOCKS]
    for kind in rng.choices(OF_FREE_CLOCKS, k=rng.randint(0, 2)):
        (fault,) = _fault(rng, kind, plan)
        faults.append(replace(fault, length=0.0) if kind == "restart" else fault)
    faults = [fault for fault in faults if not _unseen(fault, faults, plan)]
    faults.sort(key=lambda fault: fault.start)
    radio, beacon = replace(plan.radio, clocks="free"), rng.choice([0.2, 0.5])
    return replace(plan, radio=radio, beacon=beacon, untimed=(), faults=tuple(faults))


def _fault(rng, kind, plan):
    start = rng.uniform(0.7, plan.seconds * 0.7)
    length = min(rng.uniform(0.05, 1) ** 2 * plan.seconds, plan.seconds - start)
    some = tuple(rng.sample(range(plan.receivers), rng.randint(1, plan.receivers)))
    if kind == "cut":  # the agents come back one after another
        gap = rng.choice([0, 0.2, 0.5])
        return [Fault(kind, start, length + i * gap, (r,)) for i, r in enumerate(some)]
    if kind == "stall":
        return [Fault(kind, start, length, some, variant=rng.choice(["up", "down", "both"]))]
    if kind == "agent freeze":
        return [Fault(kind, start, length, some, variant=rng.choice(["", "overflow"]))]
    if kind == "reset":  # whole seconds back, the same tags come again at the same counters
        size = rng.choice([-3600, -2, -1, 0.8, rng.uniform(-1e4, 1e4), rng.uniform(-2, 2)])
        return [Fault(kind, start, size=size)]
    if kind == "wild watermark":
        size = rng.choice([0.5, -0.5, rng.uniform(-100, 100)])
        return [Fault(kind, start, rng.uniform(0.1, 0.6), some, size)]
    if kind == "wild clock":
        size, variant = rng.uniform(-100, 100), rng.choice(["", "erratic"])
        return [Fault(kind, start, length, (0,), size, variant)]
    return [Fault(kind, start, 0.0 if kind == "upgrade" else length, some)]


def _unseen(fault, faults, plan):
    """An agent cannot see a step that it was frozen through, or two at once."""
    margin = 2 * plan.period
    steps = [each for each in faults if each.kind in OF_CLOCKS and each is not fault]
    if fault.kind == "reset" and any(
        s.start - margin < fault.start < s.end + margin for s in steps
    ):
        return True
    return fault.kind in (*OF_CLOCKS, "restart") and any(
        each.kind == "agent freeze" and each.start - margin < edge < each.end + margin
        for each in faults
        for edge in (fault.start, fault.end)
    )


def _noticeable(faults, plan):
    """No agent can tell a step from a delay if it is less than the time between its readings.

    So steps are left out that would put a clock so near to where it has been.
    """
    wrap, blind = 2**plan.radio.counter_bits / plan.radio.tick_rate_hz, plan.period + 0.05
    kept, places, now = [], [0.0], 0.0
    for fault in faults:
        if fault.kind in OF_CLOCKS:
            place = now + fault.size
            if any((each - place) % wrap < blind for each in places):
                continue
            places.append(place)
            now = place if fault.kind == "reset" else now
        kept.append(fault)
    return kept
