"""The ways to make one result of many tiles."""

from typing import TypeAlias

from tilepool.tiling.blend.stitch import Blend
from tilepool.tiling.concat import Concat
from tilepool.tiling.exact.stitch import Exact

Stitch: TypeAlias = Exact | Blend | Concat
