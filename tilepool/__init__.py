from tilepool.pooling.extrema import max_pool, min_pool
from tilepool.pooling.sums import avg_pool, sum_pool
