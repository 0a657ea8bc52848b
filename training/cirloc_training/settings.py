"""What `cirloc train` can be told, and each architecture's recipe."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from cirloc_shared.bundle import MAX_LATENTS
from cirloc_shared.preparation import Preparation
from cirloc_shared.schema import require
from cirloc_shared.site import Site
from cirloc_training.card import ARCHS
from cirloc_training.centralized.table import DESIGNS

DEFAULT_LATENTS = 8


@dataclass(frozen=True, slots=True)
class Settings:
    """What is None comes from `start_from`'s model, else from the defaults."""

    arch: str | None = None
    latents: int | None = None
    holdout: str | None = None  # as `--holdout` takes it, for every recording
    site: Site | None = None  # by default, the first recording's
    steps: int | None = None
    minutes: float | None = None
    seed: int = 0
    start_from: Path | None = None  # a model to fine-tune
    head_only: bool = False  # keep that model's encoders as they are

    def __post_init__(self) -> None:
        require(self.arch in (None, *ARCHS), "arch", f"must be one of {', '.join(ARCHS)}")
        latents = self.latents or 0
        require(0 <= latents <= MAX_LATENTS, "latents", f"must be from 0 to {MAX_LATENTS}")
        require(self.steps is None or self.steps > 0, "steps", "must be 1 or more")
        require(self.minutes is None or self.minutes > 0, "minutes", "must be above 0")
        require(0 <= self.seed < 2**32, "seed", f"must be from 0 to {2**32 - 1}")
        require(self.start_from or not self.head_only, "--head-only", "needs --from MODEL")


@dataclass(frozen=True, slots=True)
class Recipe:
    preparation: Preparation
    steps: Callable[[int], int]  # from the number of bursts
    learning_rate: float = 2e-3
    weight_decay: float = 0.5
    batch: int = 128
    validation: tuple[float, float] = (0.4, 0.2)  # the stretches' length in metres, and share
    last_share: float = 0.3  # of the steps, which train on the validation stretches too


def recipe(arch: str | None, latents: int = DEFAULT_LATENTS) -> Recipe:
    if arch in DESIGNS:
        rate = DESIGNS[arch].learning_rate
        return Recipe(Preparation("paper"), _hundred_epochs, rate, 0.01, 50, (1.0, 0.06), 0)
    if arch == "paper":
        return Recipe(Preparation("paper"), _by_root(50), weight_decay=0.1)
    return Recipe(Preparation("first_path" if latents else "timing"), _by_root(50))


def for_tuning(how: Recipe, bursts: int, same_site: bool) -> Recipe:
    """The shorter the survey, the gentler: it must not undo what it does not repeat."""
    rate = min(1e-7 * bursts, 1e-3) if same_site else 1e-3
    return replace(how, steps=_by_root(20), learning_rate=rate, weight_decay=0.1)


def _hundred_epochs(bursts: int) -> int:
    return min(max(2 * bursts, 1500), 200_000)


def _by_root(factor: int) -> Callable[[int], int]:
    """A larger survey is mostly a denser one, which needs fewer passes."""
    return lambda bursts: factor * min(max(math.isqrt(bursts), 25), 500)
