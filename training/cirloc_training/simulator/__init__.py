"""Simulated recordings, from a clean laboratory hall to random working plants."""

from cirloc_training.simulator.grid import grid_plant
from cirloc_training.simulator.plant import default_plant, rearranged, trolley_survey
from cirloc_training.simulator.random_plants import plant_around, random_plant
from cirloc_training.simulator.receiving import Simulator, simulate
from cirloc_training.simulator.scene import Scene, read_scene
from cirloc_training.simulator.settings import (
    Antennas,
    Channel,
    Crystals,
    Faults,
    Hardware,
    Obstacle,
    Track,
)

__all__ = [
    "Antennas",
    "Channel",
    "Crystals",
    "Faults",
    "Hardware",
    "Obstacle",
    "Scene",
    "Simulator",
    "Track",
    "default_plant",
    "grid_plant",
    "plant_around",
    "random_plant",
    "read_scene",
    "rearranged",
    "simulate",
    "trolley_survey",
]
