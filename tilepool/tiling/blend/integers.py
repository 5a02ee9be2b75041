"""The weighted mean of integers or booleans, in whole numbers, since floats would lose low bits.

A tile adds its weight, as a whole number, and that weight times each digit of its value. These sums
lie along a last axis of the canvas. Long division turns them into the mean. With 8-bit digits,
258 of weight 3 and 256 of weight 1 give the sums (4, 4, 6): (4 * 256 + 6) / 4, which rounds to 258.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from tilepool.geometry.link import ceil_div
from tilepool.loop.passes import Canvas, Part


def _is_whole(dtype: DTypeLike) -> bool:
    return not jnp.issubdtype(dtype, jnp.inexact)


def canvas_of_sums(output: Canvas) -> Canvas:
    """What tiles add into to give `output`."""
    if output.dtype is None or not _is_whole(output.dtype):
        return output
    digits = _Digits(np.dtype(output.dtype))
    return output._replace(
        shape=(*output.shape, 1 + digits.count), dtype=digits.unsigned, decode=digits.mean
    )


def with_whole_weights(part: Part, dtypes: Sequence[np.dtype]) -> Part:
    """`part`, with its weighted results of whole `dtypes` made to suit `canvas_of_sums`."""
    shares = {
        place: write.weights
        for place, write in enumerate(part.writes)
        if write.weights and _is_whole(dtypes[place])
    }

    def fn(index: Array, *tiles: Array) -> list[Array]:
        results = list(part.fn(index, *tiles))
        for place, share in shares.items():
            results[place] = _Digits(dtypes[place]).terms(results[place], share(index))
        return results

    # A stream that skips tiles learns from the mask which positions the others covered.
    def mask(share: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda index: share(index)[..., None] > 0

    writes = [
        write._replace(weights=mask(shares[place])) if place in shares else write
        for place, write in enumerate(part.writes)
    ]
    return dataclasses.replace(part, fn=fn, writes=writes)


@dataclasses.dataclass(frozen=True)
class _Digits:
    """How the values of a dtype are split up."""

    dtype: np.dtype

    @property
    def _value_bits(self) -> int:
        return 1 if self.dtype == bool else jnp.iinfo(self.dtype).bits

    @property
    def _sum_bits(self) -> int:
        return max(32, self._value_bits)

    @property
    def _digit_bits(self) -> int:
        return self._sum_bits // 4

    @property
    def count(self) -> int:
        return ceil_div(self._value_bits, self._digit_bits)

    @property
    def unsigned(self) -> np.dtype:
        return np.dtype(f"uint{self._sum_bits}")

    @property
    def _bias(self) -> np.ndarray:
        """Added to signed values, so that none is negative."""
        signed = jnp.issubdtype(self.dtype, jnp.signedinteger)
        return np.array(signed << (self._value_bits - 1), self.unsigned)

    def terms(self, values: Array, shares: Array) -> Array:
        """What a tile adds where its `shares`, which sum to one over tiles, are not zero."""
        # Two bits are spare: one for the division's remainder, and one for weights rounded up.
        whole = 2.0 ** (self._sum_bits - self._digit_bits - 2)
        weights = jnp.maximum(jnp.round(shares * whole), 1)
        biased = values.astype(self.unsigned) + self._bias
        shifts = range((self.count - 1) * self._digit_bits, -1, -self._digit_bits)
        digits = [(biased >> shift) & (2**self._digit_bits - 1) for shift in shifts]
        factors = [jnp.ones_like(biased), *digits]
        return jnp.stack(factors, -1) * weights.astype(self.unsigned)[..., None]

    def mean[Sums: (Array, np.ndarray)](self, sums: Sums) -> Sums:  # A stream divides on the host.
        """The nearest whole number to the mean, and the even one on a tie."""
        weight = sums[..., 0].clip(1)  # It is zero where a stream skipped every tile.
        quotient, remainder = divmod(sums[..., 1], weight)
        for place in range(2, 1 + self.count):
            digit, remainder = divmod((remainder << self._digit_bits) + sums[..., place], weight)
            quotient = (quotient << self._digit_bits) + digit
        rounds_up = 2 * remainder + (quotient & 1) > weight
        return (quotient + rounds_up.astype(self.unsigned) - self._bias).astype(self.dtype)
