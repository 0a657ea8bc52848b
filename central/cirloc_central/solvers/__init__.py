"""Positions from pseudo-ranges alone, which need no survey."""

METHODS = ("irls-net", "irls-net-paper", "ls", "huber", "cauchy")
"""The first is the default."""
