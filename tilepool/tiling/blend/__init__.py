"""The weighted mean of overlapping tiles."""
