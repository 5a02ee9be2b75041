"""Fast pooling for JAX, and exact tiling of any network over images too large for it."""

from tilepool.execute.job import StagePlan
from tilepool.pooling.blur import blur_pool
from tilepool.pooling.extrema import max_pool, min_pool
from tilepool.pooling.generic import pool
from tilepool.pooling.indices import max_pool_with_indices, max_unpool
from tilepool.pooling.median import median_pool
from tilepool.pooling.mode import mode_pool
from tilepool.pooling.norms import lp_pool
from tilepool.pooling.rois.functions import roi_align, roi_pool
from tilepool.pooling.stochastic import stochastic_pool
from tilepool.pooling.stretched import adaptive_avg_pool, adaptive_max_pool, fractional_max_pool
from tilepool.pooling.sums import avg_pool, sum_pool
from tilepool.tiling.blend.stitch import Blend
from tilepool.tiling.concat import Concat
from tilepool.tiling.exact.refusals import NotLocalError
from tilepool.tiling.exact.stitch import Exact
from tilepool.tiling.mirrors import mirrored
from tilepool.tiling.plan import TilePlan, plan_tiles
from tilepool.tiling.receptive_field import ReceptiveField, receptive_field
from tilepool.tiling.stream import stream
from tilepool.tiling.tiler import tile_subnet

__all__ = [
    "Blend",
    "Concat",
    "Exact",
    "NotLocalError",
    "ReceptiveField",
    "StagePlan",
    "TilePlan",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "blur_pool",
    "fractional_max_pool",
    "lp_pool",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "median_pool",
    "min_pool",
    "mirrored",
    "mode_pool",
    "plan_tiles",
    "pool",
    "receptive_field",
    "roi_align",
    "roi_pool",
    "stochastic_pool",
    "stream",
    "sum_pool",
    "tile_subnet",
]
