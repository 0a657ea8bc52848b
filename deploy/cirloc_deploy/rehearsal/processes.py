"""cirloc's commands as child processes, and a whole site of them on loopback."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Self, TypeVar

from cirloc_central.client import Client
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.errors import CirlocError

T = TypeVar("T")
START_S, STOP_S = 60.0, 10.0


def wait_until(condition: Callable[[], T | None], timeout_s: float, what: str) -> T:
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline_s:
            raise CirlocError(f"gave up waiting for {what} after {timeout_s:g} s")
        time.sleep(0.05)
    return result


def _spawn(words: Sequence[object], out: IO[bytes] | int) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "cirloc_deploy.rehearsal.tethered", *map(str, words)]
    # Settings for the user's own servers, such as their history, are not meant for these.
    env = {key: value for key, value in os.environ.items() if not key.startswith("CIRLOC_")}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out, stderr=out, env=env)


def run(*words: object) -> None:
    """Run a command to its end, with all that it prints on our standard error."""
    with _spawn(words, 2) as process:
        if process.wait():
            raise CirlocError(f"`{words[0]} {words[1]}` failed")


class Process:
    """A server or an agent, which logs to a file."""

    def __init__(self, words: Sequence[object], log: Path) -> None:
        self.name, self.log = str(words[0]), log
        with log.open("wb") as out:
            self.popen = _spawn(words, out)

    def logged(self, pattern: str) -> str:
        """Wait for the log to match, and return the pattern's group."""

        def match() -> re.Match[str] | None:
            ended = self.popen.poll() is not None
            found = re.search(pattern, text := self.log.read_text())
            if ended and not found:
                raise CirlocError(f"{self.name} has stopped: {text.strip()}")
            return found

        return wait_until(match, START_S, self.name)[1]

    @property
    def address(self) -> Address:
        return Address.parse(self.logged(r"listening on (\S+)\n"))

    def wait(self) -> int:
        try:
            return self.popen.wait(STOP_S)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            return self.popen.wait()
        finally:
            if self.popen.stdin:
                self.popen.stdin.close()


class LocalSite:
    """Starts servers and agents on free ports of loopback, and stops them all on leaving."""

    def __init__(self, bundle: Path, folder: Path) -> None:
        self.bundle, self.site = bundle, Bundle.read(bundle).manifest.site
        self.servers: list[Process] = []
        self.agents: dict[str, Process] = {}
        self._folder = folder
        self._all: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for role in ("edge-agent", "central-server"):  # the agents wait for their last answers
            group = [process for process in self._all if process.name == role]
            for process in group:
                process.popen.terminate()
                process.popen.send_signal(signal.SIGCONT)
            for process in group:
                process.wait()

    def start_server(self, *options: object, bundle: Path | None = None) -> Process:
        """Later options override earlier ones, so `options` may name a port or a state folder."""
        defaults = ("--listen", "0", "--state", self._folder / "state")
        self.servers.append(self._start("central-server", bundle, *defaults, *options))
        return self.servers[-1]

    def start_agent(self, receiver: str, *options: object, bundle: Path | None = None) -> Process:
        """It streams to the latest server unless `options` has --central."""
        if "--central" not in options:
            options = (*options, "--central", self.servers[-1].address)
        defaults = (f"--receiver={receiver}", "--listen", "0", "--fpga", "127.0.0.1")
        self.agents[receiver] = self._start("edge-agent", bundle, *defaults, *options)
        return self.agents[receiver]

    def start(self, *server_options: object) -> Client:
        """A server, and a connected agent for every receiver."""
        server = self.start_server(*server_options)
        for name in self.site.names:
            self.start_agent(name)
        self.targets()
        return Client(server.address)

    def targets(self) -> dict[str, Address]:
        """Where each agent takes datagrams, once all have reached a server."""
        for agent in self.agents.values():
            agent.logged("(connected to)")
        return {name: agent.address for name, agent in self.agents.items()}

    def _start(self, command: str, bundle: Path | None, *options: object) -> Process:
        log = self._folder / f"{len(self._all)}-{command}.log"
        self._all.append(Process([command, (bundle or self.bundle).resolve(), *options], log))
        return self._all[-1]
