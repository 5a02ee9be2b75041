"""Fast pooling for JAX, and exact tiling of any network over images too large for it."""

from tilepool.locality.refusal import NotLocalError
from tilepool.pooling.extrema import max_pool, min_pool
from tilepool.pooling.sums import avg_pool, sum_pool
from tilepool.tiling.blend import Blend
from tilepool.tiling.concat import Concat
from tilepool.tiling.exact import Exact
from tilepool.tiling.plan import TilePlan, plan_tiles
from tilepool.tiling.reading import ReceptiveField, receptive_field
from tilepool.tiling.tiler import tile_subnet
