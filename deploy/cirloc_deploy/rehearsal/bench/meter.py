"""What processes cost while they work."""

import psutil

from cirloc_deploy.rehearsal.processes import Process


class Meter:
    """Counts the processor time of all their threads, from the moment it is made."""

    def __init__(self, *processes: Process) -> None:
        self._processes = [psutil.Process(each.popen.pid) for each in processes]
        self._start_s, self._peak_mb = self._used_s(), 0.0

    def cpu_s(self) -> float:
        return max(self._used_s() - self._start_s, 0.01)

    def rss_mb(self) -> float:
        return float(sum(each.memory_info().rss for each in self._processes)) / 1e6

    def peak_mb(self) -> float:
        """The most that any call of this method has seen."""
        self._peak_mb = max(self._peak_mb, self.rss_mb())
        return self._peak_mb

    def _used_s(self) -> float:
        return float(sum(sum(each.cpu_times()[:2]) for each in self._processes))
