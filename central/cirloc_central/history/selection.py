"""Which rows a question is about."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cirloc_shared.errors import CirlocError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
END_NS = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Selection:
    """From `from_ns` up to, but without, `to_ns`. No tags or zones means all of them."""

    from_ns: int = 0
    to_ns: int = END_NS
    tags: tuple[int, ...] = ()
    zones: tuple[str, ...] = ()  # of events
    after_id: int = 0  # of events

    def __post_init__(self) -> None:
        if self.from_ns >= self.to_ns:
            raise CirlocError("`from` must be before `to`")


def parse_time(text: str) -> int:
    """Nanoseconds of UTC, from ISO 8601 with a time zone."""
    example = "write it as 2027-01-15T08:00Z, or 2027-01-15T09:00+01:00"
    try:
        # A "+" that is typed into a URL arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(:[0-9.]+) (?=[0-9])", r"\1+", text.strip()))
    except ValueError:
        raise CirlocError(f"{text!r:.60} is not a time; {example}") from None
    if moment.tzinfo is None:
        raise CirlocError(f"{text!r:.60} has no time zone; {example}")
    return min(max((moment - _EPOCH) // timedelta(microseconds=1) * 1000, 0), END_NS)
