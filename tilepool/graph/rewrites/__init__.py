"""Spells some operations in another way, which tiles with less stored or in fewer passes."""

# Importing a family registers its rewrites.
from tilepool.graph.rewrites import gradients, periodic, slices, statistics, windows
from tilepool.graph.rewrites.registry import rewritten

__all__ = ["gradients", "periodic", "rewritten", "slices", "statistics", "windows"]
