"""Runs a network tile by tile: the three stitches, on one device, a mesh or a stream."""
