"""What agents and servers say of themselves: to `cirloc status`, the map and Prometheus."""

from dataclasses import dataclass, field

from cirloc_shared.schema import OMIT_DEFAULT


@dataclass(frozen=True, slots=True)
class Books:
    """Counts of records since the start: received = done + waiting + all that was dropped."""

    received: int = 0
    done: int = 0  # fused at the server; acknowledged at an agent
    waiting: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # by reason

    def __str__(self) -> str:
        parts = [f"{self.done:,} done", f"{self.waiting:,} waiting"]
        parts += [f"{count:,} dropped ({reason})" for reason, count in self.dropped.items()]
        return f"{self.received:,} records received = {' + '.join(parts)}"


@dataclass(frozen=True, slots=True)
class AgentStatus:
    receiver: str
    books: Books
    datagrams: int
    bad_datagrams: dict[str, int]  # by reason
    lost_datagrams: int  # gaps in the FPGA's sequence numbers
    level_db: float | None  # mean peak magnitude of the latest windows, in dB of one count
    clipped_share: float  # of the latest windows
    connected: dict[str, bool]  # by server address


@dataclass(frozen=True, slots=True)
class ClockStatus:
    """A free clock. The first two are None while it is not known."""

    rate_ppm: float | None  # against the median receiver's
    sync_error_ns: float | None  # its standard error against its neighbours
    beacons_per_s: float


@dataclass(frozen=True, slots=True)
class ReceiverStatus:
    name: str
    # "ok", "offline", "silent", "wild clock", "unknown clock", "wrong encoder" or "left out"
    state: str
    records_per_s: float
    heard_share: float  # of the latest bursts
    residual_m: float | None  # worst disagreement with a reference tag's surveyed place
    drift_ns: float
    agent: AgentStatus | None
    clock: ClockStatus | None = field(default=None, metadata=OMIT_DEFAULT)


@dataclass(frozen=True, slots=True)
class Alarm:
    kind: str
    subject: str  # a receiver, a tag, a place or a file
    message: str


@dataclass(frozen=True, slots=True)
class HistoryStatus:
    size_bytes: int
    max_bytes: int
    held_days: float  # since its oldest position
    room_days: float | None  # what `max_bytes` holds at the present rate
    keep_days: dict[str, float]  # by group; other tags stay until the size limit is reached


@dataclass(frozen=True, slots=True)
class ServerStatus:
    bundle_id: str
    encoder_id: str
    books: Books
    positions: int
    late_positions: int
    positions_per_s: float
    latency_p99_ms: float  # from a burst's first record arriving to its position being published
    subscribers: int
    unsent: dict[str, int]  # positions that an output or a slow subscriber lost, by its name
    receivers: tuple[ReceiverStatus, ...]
    alarms: tuple[Alarm, ...]
    history: HistoryStatus | None = field(default=None, metadata=OMIT_DEFAULT)
