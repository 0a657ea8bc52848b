"""The centralized networks of the CIR paper's Table 3, as sequences of blocks.

A block is a tuple of its name and its sizes:

    ("conv", filters, kernel, stride)   ("pool", kernel)   ("average",)   ("dense", units)
    ("inception", 1x1, 3x3's reduction, 3x3, 5x5's reduction, 5x5, pool's projection)
    ("side",), an intermediate regressor that only training uses
"""

from dataclasses import dataclass

from cirloc_training.centralized.image import ImageKind

Block = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Design:
    blocks: tuple[Block, ...]
    image: ImageKind = "padded"
    learning_rate: float = 1e-3


_ROOT_END = (("conv", 64, 1, 1), ("conv", 192, 3, 1), ("pool", 3))
_ROOT = (("conv", 64, 7, 2), ("pool", 3), *_ROOT_END)
_ROOT_RE = (("conv", 64, 3, 1), ("pool", 3), *_ROOT_END)
_ROOT_RE_NOP = (("conv", 64, 3, 1), *_ROOT_END)
_REGRESSOR = (("conv", 128, 1, 1), ("dense", 1024))
SIDE = (("average",), *_REGRESSOR)
_INCEPTIONS = (
    ("inception", 64, 96, 128, 16, 32, 32),
    ("inception", 128, 128, 192, 32, 96, 64),
    ("pool", 2),
    ("inception", 192, 96, 208, 16, 48, 64),
    ("side",),
    ("inception", 160, 112, 224, 24, 64, 64),
    ("inception", 128, 128, 256, 24, 64, 64),
    ("inception", 112, 144, 288, 32, 64, 64),
    ("side",),
    ("inception", 256, 160, 320, 32, 128, 128),
    ("pool", 2),
    ("inception", 256, 160, 320, 32, 128, 128),
    ("inception", 384, 192, 384, 48, 128, 128),
)
_WIDE = (("dense", 4096), ("dense", 4096))
_ALEXNET = (
    *(("conv", 96, 11, 1), ("pool", 3), ("conv", 256, 5, 1), ("pool", 3)),
    *(("conv", 384, 3, 1), ("conv", 384, 3, 1), ("conv", 256, 3, 1), ("pool", 3)),
)


def _vgg(*depths: int) -> tuple[Block, ...]:
    blocks: list[Block] = []
    for filters, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
        blocks += [*[("conv", filters, 3, 1)] * depth, ("pool", 2)]
    return (*blocks, *_WIDE)


DESIGNS = {
    "googlenet": Design(_ROOT + _INCEPTIONS, learning_rate=3e-4),
    "g-re": Design(_ROOT_RE + _INCEPTIONS, learning_rate=3e-4),
    "g-re-nop": Design(_ROOT_RE_NOP + _INCEPTIONS, learning_rate=2e-4),
    "smallnet": Design(_ROOT + _REGRESSOR),
    "smallnet-re": Design(_ROOT_RE + _REGRESSOR, learning_rate=3e-4),
    "alexnet": Design(_ALEXNET + _WIDE, learning_rate=1e-4),
    "vgg-16": Design(_vgg(2, 2, 3, 3, 3), learning_rate=1e-4),
    "vgg-19": Design(_vgg(2, 2, 4, 4, 4), learning_rate=1e-4),
}
DESIGNS |= {
    f"{name}-{image}": Design(DESIGNS[name].blocks, image, DESIGNS[name].learning_rate)
    for name in ("googlenet", "smallnet")
    for image in ("timing", "stacked")
}
