"""One module for each family of primitives."""

from tilepool.locality.families import (
    elementwise,
    indexing,
    layout,
    positions,
    reductions,
    stencils,
)

__all__ = ["elementwise", "indexing", "layout", "positions", "reductions", "stencils"]
