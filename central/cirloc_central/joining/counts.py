"""What has become of the records that a server received."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class Counts:
    received: Counter[str] = field(default_factory=Counter)  # records, by receiver
    dropped: Counter[str] = field(default_factory=Counter)  # records, by reason
    fused: int = 0  # records
    published: int = 0  # bursts
    # Of a sample of the latest live bursts, from their first record's arrival.
    latencies_ns: deque[NDArray[np.int64]] = field(default_factory=lambda: deque(maxlen=250))
