"""What a model folder says of itself. Reading it needs no TensorFlow."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from cirloc_shared import schema
from cirloc_shared.bundle import MAX_LATENTS, Manifest
from cirloc_shared.errors import CirlocError
from cirloc_shared.schema import OMIT_DEFAULT, require
from cirloc_shared.site import Point
from cirloc_training.centralized.table import DESIGNS

CARD = "model.json"
WEIGHTS = "weights.npz"
SAMPLE = "sample.h5"
"""A recording of some of the survey's bursts, on which `split-model` checks its work."""

ARCHS = ("default", "paper", *DESIGNS)


@dataclass(frozen=True, slots=True)
class Frame:
    """The origin and the unit in which a network sees the site."""

    centre: Point
    size_m: float


@dataclass(frozen=True, slots=True)
class Card:
    FORMAT: ClassVar[int] = 2  # which added the model by link; the others are still written as 1

    manifest: Manifest  # all that a bundle takes over; it names no files yet
    latents: int
    frame: Frame = Frame((0.0, 0.0, 0.0), 1.0)  # this and the next two are for a `SiteModel`
    landmarks: tuple[tuple[float, float], ...] = ()  # x and y of some surveyed places
    reach_m: float = 0.0  # all of the survey lies this close to a landmark
    encoder: str | None = None  # the Keras configuration of a user's encoder, as JSON
    steps: int = 0
    planned_steps: int = 0  # more than `steps` if the time ran out
    seconds: float = 0.0
    seed: int = 0
    # For a `LinkModel`: the site's input `radio`, and the size of the place map's cells.
    radio: tuple[float, ...] = field(default=(), metadata=OMIT_DEFAULT)
    cell_m: float | None = field(default=None, metadata=OMIT_DEFAULT)
    format: int = 1

    def __post_init__(self) -> None:
        require(self.manifest.arch in ARCHS, "manifest.arch", f"must be one of {', '.join(ARCHS)}")
        require(self.manifest.area or self.is_by_link, "manifest.area", "this key is missing")
        require(0 <= self.latents <= MAX_LATENTS, "latents", f"must be from 0 to {MAX_LATENTS}")

    @property
    def is_by_link(self) -> bool:
        """Whether it is a `LinkModel`, and not a `SiteModel`."""
        return self.manifest.preparation.kind == "link"

    @property
    def dims(self) -> int:
        return 3 if self.manifest.height_m is None else 2


def is_model(path: Path) -> bool:
    return (path / CARD).is_file()


def read_card(path: Path) -> Card:
    if not is_model(path):
        raise CirlocError(f"{path} is not a model: it has no {CARD}; `cirloc train` makes one")
    return schema.read(Card, path / CARD, "json")
