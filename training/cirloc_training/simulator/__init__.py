"""Simulated recordings of a box-shaped hall with racks in it."""

from cirloc_training.simulator.receiving import Simulator, simulate
from cirloc_training.simulator.scene import Channel, Obstacle, Scene, Track, read_scene

__all__ = ["Channel", "Obstacle", "Scene", "Simulator", "Track", "read_scene", "simulate"]
