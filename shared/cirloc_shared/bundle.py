"""The bundle: a manifest, one TFLite encoder per receiver, and the head."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from cirloc_shared import schema
from cirloc_shared.areas import Floor
from cirloc_shared.calibration import Calibration
from cirloc_shared.errors import CirlocError
from cirloc_shared.floor_plans import read_plans
from cirloc_shared.preparation import Preparation
from cirloc_shared.schema import OMIT_DEFAULT, require
from cirloc_shared.site import Point, Site, read_site

MANIFEST = "manifest.json"
SEAL = "manifest.sha256"
HEAD = "head.tflite"
MAX_LATENTS = 1024
SURVEY_CELL_M = 2.0
RADIO_TRAITS, HEAD_TRAITS = 8, 6
"""The numbers by which the default model's encoder, and its head, know a receiver."""
CARRY_HEIGHT_M = 1.3
"""How far above the floor tags usually are."""


@dataclass(frozen=True, slots=True)
class EncoderEntry:
    """One receiver's encoder: `features` in, `latents` out."""

    file: str
    scale: float  # a latent's value is scale * (what is sent - zero_point)
    zero_point: int
    test_latents: tuple[tuple[float, ...], ...] = ()  # what it sends for `TestVectors.cir`
    # The default model's receivers share one file, whose input `radio` is this.
    radio: tuple[float, ...] = field(default=(), metadata=OMIT_DEFAULT)


@dataclass(frozen=True, slots=True)
class TestVectors:
    """Inputs, and what they gave when the bundle was made. Edge and centre run them at start."""

    cir: tuple[tuple[tuple[float, float], ...], ...] = ()  # [window, tap, 2]
    shift_taps: tuple[float, ...] = ()  # [window]
    latents: tuple[tuple[tuple[float, ...], ...], ...] = ()  # [burst, receiver, latent], as sent
    t_cir: tuple[tuple[int, ...], ...] = ()  # [burst, receiver]
    heard: tuple[tuple[bool, ...], ...] = ()  # [burst, receiver]
    position: tuple[Point, ...] = ()  # [burst]


@dataclass(frozen=True, slots=True)
class Manifest:
    FORMAT: ClassVar[int] = 2  # which added the head "links"; the others are still written as 1

    site: Site
    arch: str
    # "links" and "tflite" are HEAD, with a slot for each link or an input for each receiver.
    # "solver" is the method that `arch` names, and "none" locates nothing.
    head: Literal["links", "tflite", "solver", "none"]
    preparation: Preparation
    calibration: Calibration
    area: tuple[Point, Point] | None = None  # the corners of what was surveyed
    height_m: float | None = None  # the z that is assumed; None where z is estimated
    latents: int = 0
    latent_type: Literal["int8", "float32"] = "int8"
    encoders: dict[str, EncoderEntry] = field(default_factory=dict)  # by receiver
    max_radius_m: float | None = None  # a burst with a larger error radius is refused
    # x, y and the median error radius of the survey's bursts, in each SURVEY_CELL_M square.
    survey_radius_m: tuple[Point, ...] = ()
    trained_on: dict[str, str] = field(default_factory=dict)  # which bursts, by recording
    accuracy_m: dict[str, float] = field(default_factory=dict)
    tools: dict[str, str] = field(default_factory=dict)
    test: TestVectors = TestVectors()
    sha256: dict[str, str] = field(default_factory=dict)  # by file
    # For the head "links": the z at which tags were found, and what it knows of each receiver.
    found_height_m: float | None = field(default=None, metadata=OMIT_DEFAULT)
    traits: dict[str, tuple[float, ...]] = field(default_factory=dict, metadata=OMIT_DEFAULT)
    # Where each receiver's links were poor in training; see `locating.link_map`.
    link_map: dict[str, tuple[str, ...]] = field(default_factory=dict, metadata=OMIT_DEFAULT)
    # A trained head keeps the number of its slots when receivers are added or retired.
    slots: int = field(default=0, metadata=OMIT_DEFAULT)
    plans: dict[str, str] = field(default_factory=dict, metadata=OMIT_DEFAULT)  # see `plan`
    # Once it is amended: the id of the bundle as it was made, and hashes of the parts of its site
    # that site files have replaced.
    made_from: str = field(default="", metadata=OMIT_DEFAULT)
    outdated: tuple[str, ...] = field(default=(), metadata=OMIT_DEFAULT)
    format: int = 1

    def __post_init__(self) -> None:
        require(0 <= self.latents <= MAX_LATENTS, "latents", f"must be from 0 to {MAX_LATENTS}")
        require(self.slots >= 0, "slots", "must not be negative")
        wanted = set(self.site.names if self.latents else ())
        require(set(self.encoders) == wanted, "encoders", "must name the site's receivers")
        for name, traits in self.traits.items():
            require(len(traits) == HEAD_TRAITS, f"traits.{name}", f"must be {HEAD_TRAITS} numbers")
        placed = self.head != "links" or self.site.positions is not None
        require(placed, "site.receivers", "this head needs their positions")
        for name in self.sha256:
            require(re.fullmatch(r"[\w-]+\.tflite", name), "sha256", f"bad file name {name!r}")
        for name in self.files():
            require(name in self.sha256, "sha256", f"has no hash of {name}")

    @property
    def min_receivers(self) -> int:
        return 3 if self.preparation.kind == "link" or self.height_m is not None else 4

    @property
    def usual_height_m(self) -> float:
        """The z at which a tag is expected, unless its links say otherwise."""
        floor_m, ceiling_m = self.site.z_range_m
        found_m = self.found_height_m
        usual_m = floor_m + CARRY_HEIGHT_M if found_m is None else found_m
        return min(max(usual_m, floor_m), ceiling_m)

    def plan(self, floor: Floor) -> bytes | None:
        """The floor's drawing. A site that came by way of a recording has none."""
        text = self.plans.get(floor.plan or "")
        return None if text is None else base64.b64decode(text)

    def files(self, receiver: str | None = None) -> list[str]:
        """The model files of the whole bundle, or those that one receiver's agent needs."""
        names = [entry.file for name, entry in self.encoders.items() if receiver in (None, name)]
        has_file = self.head in ("links", "tflite") or HEAD in self.sha256  # as a solver may
        return list(dict.fromkeys(names)) + [HEAD] * (has_file and receiver is None)


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Bundle:
    """A manifest, and those of its files that a role needs, checked against their hashes."""

    manifest: Manifest
    files: dict[str, bytes]

    def __post_init__(self) -> None:
        for name, content in self.files.items():
            if sha256(content) != self.manifest.sha256.get(name):
                raise CirlocError(f"the bundle is damaged: {name} does not match its hash")

    @classmethod
    def read(cls, path: Path | str, receiver: str | None = None) -> "Bundle":
        """Read what the centre needs (the head), or what one receiver's agent needs.

        Other encoders are read if they are there. A site file gives a bundle with no model, which
        serves for bring-up and surveys.
        """
        path = Path(path)
        if path.suffix.lower() == ".toml":
            return cls.of_site_file(path, with_plans=receiver is None)
        if not (path / MANIFEST).is_file():
            raise CirlocError(f"{path} is not a bundle: it has no {MANIFEST}; see split-model")
        manifest = schema.read(Manifest, path / MANIFEST, "json")
        if not (path / SEAL).is_file() or (path / SEAL).read_bytes() != _seal(path):
            raise CirlocError(f"the bundle {path} is damaged: {MANIFEST} does not match {SEAL}")
        names = manifest.files(receiver)
        for name in names:
            if not (path / name).is_file() and (receiver is not None or name == HEAD):
                raise CirlocError(f"the bundle {path} is damaged: {name} is missing")
        return cls(manifest, {n: (path / n).read_bytes() for n in names if (path / n).is_file()})

    @classmethod
    def of_site_file(cls, path: Path, with_plans: bool = True) -> "Bundle":
        site = read_site(path)
        no_model = Manifest(site, "none", "none", Preparation("timing"), Calibration())
        return cls(replace(no_model, plans=read_plans(site, path) if with_plans else {}), {})

    def write(self, folder: Path) -> None:
        """Fill an empty folder, such as a draft of `files.atomic(..., marker=MANIFEST)`."""
        for name, content in {**self.files, MANIFEST: self.manifest_json}.items():
            (folder / name).write_bytes(content)
        (folder / SEAL).write_bytes(_seal(folder))

    def file(self, name: str) -> bytes:
        if name not in self.files:
            raise CirlocError(f"the bundle is incomplete: {name} is missing")
        return self.files[name]

    def amended(self, manifest: Manifest) -> "Bundle":
        """The same model under another manifest."""
        if manifest == self.manifest:
            return self
        return Bundle(replace(manifest, made_from=self.model_id), self.files)

    def part(self, receiver: str) -> "Bundle":
        """What one receiver's agent needs. It tells nothing of tags, zones or floors."""
        common = self._for_agents
        part = Bundle(common.manifest, {n: self.file(n) for n in self.manifest.files(receiver)})
        vars(part)["manifest_json"] = common.manifest_json  # it is slow to make, and the same
        return part

    @cached_property
    def _for_agents(self) -> "Bundle":
        whole, site = self.manifest, self.manifest.site
        manifest = Manifest(
            Site(site.radio, site.receivers, site.reference_tags, name=site.name),
            whole.arch,
            whole.head,
            whole.preparation,
            Calibration(),
            latents=whole.latents,
            latent_type=whole.latent_type,
            encoders=whole.encoders,
            test=TestVectors(whole.test.cir, whole.test.shift_taps),
            sha256=whole.sha256,
            format=whole.format,
        )
        return Bundle(manifest, {})

    @cached_property
    def manifest_json(self) -> bytes:
        return schema.to_json(self.manifest).encode()

    @cached_property
    def id(self) -> str:
        return sha256(self.manifest_json)[:16]

    @property
    def model_id(self) -> str:
        """It stays the same while a bundle is amended."""
        return self.manifest.made_from or self.id

    @cached_property
    def encoder_id(self) -> str:
        """Covers all that decides what an edge sends, so a new head alone leaves it unchanged."""
        manifest, radio = self.manifest, self.manifest.site.radio
        facts: list[object] = [
            [radio.sample_rate_hz, radio.tick_rate_hz, radio.taps, radio.counter_bits],
            [schema.to_document(manifest.preparation), manifest.latents, manifest.latent_type],
            manifest.site.names,
            {
                n: [manifest.sha256[e.file], e.scale, e.zero_point, *e.radio]
                for n, e in manifest.encoders.items()
            },
        ]
        if manifest.format > 1:  # an agent sends the reference tags to every shard
            facts.append(sorted(tag.id for tag in manifest.site.reference_tags))
        return sha256(json.dumps(facts, sort_keys=True).encode())[:16]


def _seal(folder: Path) -> bytes:
    return f"{sha256((folder / MANIFEST).read_bytes())}  {MANIFEST}\n".encode()
