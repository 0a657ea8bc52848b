"""From recordings to a model folder."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cirloc_shared.errors import CirlocError
from cirloc_shared.files import check_output
from cirloc_training.card import CARD, read_card
from cirloc_training.free_clocks import open_like, open_recording
from cirloc_training.links.training import train_by_link
from cirloc_training.model import Model
from cirloc_training.settings import Settings
from cirloc_training.site_training import train_for_site
from cirloc_training.splits import fingerprint


def train(
    paths: Sequence[Path | str],
    out: Path | str,
    settings: Settings | None = None,
    encoder: Any = None,
    force: bool = False,
) -> Model:
    """Train a model on the recordings at `paths`, and write it to the folder `out`.

    `encoder` replaces the built-in one. It is a function from the shape of a window's features,
    (taps, channels), to a `keras.Model` that gives a vector of latents for each window.
    The same call after an interruption goes on where that one stopped.
    """
    settings, out = settings or Settings(), Path(out)
    check_output(out, force, CARD)
    parent = read_card(settings.start_from) if settings.start_from else None
    if encoder is not None and (parent or settings.latents is not None):
        raise CirlocError("an encoder of your own sets the latents of a new, distributed model")
    with ExitStack() as stack:
        recordings = [stack.enter_context(open_recording(paths[0], settings.site))]
        recordings += [stack.enter_context(open_like(p, recordings[0])) for p in paths[1:]]
        if settings.arch == "paper" and recordings[0].site.radio.clocks == "free":
            raise CirlocError("--arch paper sends no arrival times, which free clocks need")
        names = [fingerprint(recording) for recording in recordings]
        for index, recording in enumerate(recordings):
            if names[index] in names[:index]:
                raise CirlocError(f"{recording.path} is given twice, or is a copy of another")
        by_link = settings.arch in (None, "default") and recordings[0].site.positions is not None
        by_link = parent.is_by_link if parent else by_link
        trainer = train_by_link if by_link else train_for_site
        return trainer(recordings, out, settings, parent, encoder, force)
