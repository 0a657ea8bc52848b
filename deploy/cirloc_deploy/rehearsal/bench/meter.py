"""What a process costs while it works."""

import psutil

from cirloc_deploy.rehearsal.processes import Process


class Meter:
    """Counts the processor time of all of a process's threads, from the moment it is made."""

    def __init__(self, process: Process) -> None:
        self._process = psutil.Process(process.popen.pid)
        self._start_s = sum(self._process.cpu_times()[:2])

    def cpu_s(self) -> float:
        return max(float(sum(self._process.cpu_times()[:2]) - self._start_s), 0.01)

    def rss_mb(self) -> float:
        return float(self._process.memory_info().rss) / 1e6
