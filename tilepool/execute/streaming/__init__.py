"""Tiling of images that do not fit in memory, from one store to another."""
