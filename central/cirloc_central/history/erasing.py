"""Takes one tag out of every file of the history."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from cirloc_central.history.event_log import EventLog
from cirloc_central.history.folder import DAMAGE, Folder
from cirloc_central.history.names import Kind
from cirloc_shared.errors import CirlocError


def erase(
    tag: int, folder: Folder, events: EventLog, result: Future[Counter[Kind]]
) -> Iterator[None]:
    """It yields after each file, so that writing can go on. `result` counts the deleted rows."""

    def keep(tags: NDArray[np.uint32], _: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.not_equal(tags, tag)

    counts, problems = Counter[Kind](), list[str]()
    try:
        events.sift(keep)
        for file in sorted(folder.look_again(), key=lambda file: -file.name.number):
            try:
                counts[file.kind] += folder.sift(file, keep)
            except DAMAGE as error:
                problems.append(f"{file.path}: {error}")
            yield
    except OSError as error:
        problems.append(str(error))
    if problems:
        advice = "make room on the disk, or delete a damaged file, and erase again"
        problem = f"{len(problems)} of the history's files may still hold tag {tag}; {advice}"
        result.set_exception(CirlocError(f"{problem}. The first is {problems[0]}"))
    else:
        result.set_result(counts)
