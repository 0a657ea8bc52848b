"""Whole sites on one machine: replay, demo and bench."""
