"""Tiling that gives the untiled result."""
