"""Runs `answers` in a process of low priority. In a thread they would hold the fusion's GIL.

The server and its own child exchange pickles, each after its length. The child ends with its input.
"""

import asyncio
import os
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from cirloc_central.history.limits import MAX_QUERY_S
from cirloc_shared.errors import CirlocError


class Worker:
    """For one event loop and one question at a time. The first one starts the process."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._reading = asyncio.Lock()

    async def ask(self, function: str, *arguments: object) -> bytes:
        """It raises what the answer raises, a TimeoutError, or an EOFError if the process died."""
        if self._process is None or self._process.returncode is not None:
            # In a session of its own, it is spared the Ctrl-C that is meant for the server.
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, "-Pm", __name__, stdin=PIPE, stdout=PIPE, start_new_session=True
            )
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            async with self._reading, asyncio.timeout(MAX_QUERY_S):
                requests.write(_framed((function, arguments)))
                size = int.from_bytes(await replies.readexactly(8))
                answer = pickle.loads(await replies.readexactly(size))
        except BaseException:
            await self.close()
            raise
        if isinstance(answer, CirlocError):
            raise answer
        return bytes(answer)

    async def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            async with self._reading:
                await process.communicate()


def _framed(value: object) -> bytes:
    content = pickle.dumps(value)
    return len(content).to_bytes(8) + content


def _serve() -> None:
    os.nice(5)
    from cirloc_central.history import answers

    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        function, arguments = pickle.loads(sys.stdin.buffer.read(size))
        try:
            answer = getattr(answers, function)(*arguments)
        except (CirlocError, OSError) as error:
            answer = CirlocError(str(error))
        sys.stdout.buffer.write(_framed(answer))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # the server was killed
        _serve()
