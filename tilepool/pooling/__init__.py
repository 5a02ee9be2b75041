"""Pooling: kernels that apply the windows which `tilepool.geometry` lays."""
