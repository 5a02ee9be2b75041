"""Spells some operations in another way, which tiles with less stored or in fewer passes."""

# Importing a family registers its rewrites.
from tilepool.graph.rewrites import slices, statistics, windows
from tilepool.graph.rewrites.registry import rewritten

__all__ = ["rewritten", "slices", "statistics", "windows"]
