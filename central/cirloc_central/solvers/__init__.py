"""Positions from pseudo-ranges alone, which need no survey."""

METHODS = ("irls-net", "irls-net-paper", "ls", "huber", "cauchy")
"""The first is the default."""
UNITS_M = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}
"""The units that files of anchors and ranges may be in."""
