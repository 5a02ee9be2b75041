"""Passes split over the devices of a mesh axis."""
