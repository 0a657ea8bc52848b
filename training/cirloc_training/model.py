"""A trained model: its folder, and its positions before it is split."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cirloc_shared import schema
from cirloc_shared.bundle import Manifest
from cirloc_shared.columns import Fixes
from cirloc_shared.errors import CirlocError
from cirloc_shared.quiet import silenced
from cirloc_shared.recording import Measurements, Recording
from cirloc_training.card import CARD, WEIGHTS, Card, read_card
from cirloc_training.splits import Rows


@dataclass(frozen=True, slots=True)
class EncoderPart:
    """What becomes one encoder file of a bundle."""

    file: str
    receivers: dict[str, tuple[float, ...]]  # those that run it, each with its input `radio`
    encode: Callable[..., Any]  # from the inputs, by name, to the latents
    examples: dict[str, NDArray[np.float32]]  # inputs that set the int8 scales


class Model(ABC):
    card: Card
    network: Any  # a Keras model

    @staticmethod
    def untrained(card: Card) -> "Model":
        with silenced():  # TensorFlow reports on its search for a GPU
            from cirloc_training.links.model import LinkModel
            from cirloc_training.site_model import SiteModel

            return LinkModel(card) if card.is_by_link else SiteModel(card)

    @staticmethod
    def read(path: Path | str) -> "Model":
        card = read_card(Path(path))
        try:
            with np.load(Path(path, WEIGHTS)) as saved:
                arrays = dict(saved)
            if not all(np.isfinite(each).all() for each in arrays.values()):
                raise ValueError("it holds NaN or infinity")
            model = Model.untrained(card)
            model.load(arrays)
        except (OSError, KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise CirlocError(f"the model {path} is damaged: {WEIGHTS}: {error!s:.200}") from error
        return model

    def write(self, folder: Path) -> None:
        (folder / CARD).write_text(schema.to_json(self.card))
        np.savez(folder / WEIGHTS, allow_pickle=False, **self.arrays())

    @property
    def manifest(self) -> Manifest:
        return self.card.manifest

    def over(self, recording: Recording, rows: Rows | None = None) -> Fixes:
        tag = recording.labels.tag
        return Fixes.concatenate([self(chunk, tag[part]) for part, chunk in recording.chunks(rows)])

    @abstractmethod
    def __call__(self, measurements: Measurements, tag: NDArray[np.uint32] | None = None) -> Fixes:
        """Locate the bursts of a recording that was opened through `manifest.site`."""

    @abstractmethod
    def arrays(self) -> dict[str, NDArray[Any]]:
        """What goes into the file WEIGHTS."""

    @abstractmethod
    def load(self, arrays: dict[str, NDArray[Any]]) -> None:
        """Take back what `arrays` gave."""

    @abstractmethod
    def encoder_parts(self) -> list[EncoderPart]:
        """For a model that has latents."""

    @abstractmethod
    def head_part(self) -> tuple[Any, Any, dict[str, tuple[int | None, ...]]]:
        """`Manifest.head`, the head as a function, and its inputs' shapes without the batch."""
