"""The ways to make one result of many tiles."""

from tilepool.tiling.blend.stitch import Blend
from tilepool.tiling.concat import Concat
from tilepool.tiling.exact.stitch import Exact

Stitch = Exact | Blend | Concat  # Not a `type` statement, which `isinstance` refuses.
