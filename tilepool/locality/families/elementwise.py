"""Primitives that treat each position by itself, perhaps mixing along other axes."""

from collections.abc import Iterable

from tilepool.graph.nodes import Node
from tilepool.locality.rules import Path, kept, rule

# Finite operands give these finite values and finite slopes.
# fmt: off
TAME = [
    "abs", "add", "add_any", "and", "atan", "ceil", "clamp", "complex", "conj",
    "convert_element_type", "copy", "cos", "cospi", "erf", "erfc", "floor", "fma", "fmuladd",
    "imag", "logistic", "max", "min", "mul", "neg", "not", "one_minus_square", "or", "polynomial",
    "real", "reduce_precision", "round", "select_n", "sign", "sin", "sinpi", "square",
    "stop_gradient", "sub", "tanh", "xor", "device_put", "layout_constraint", "name", "pvary",
    "relayout", "reshard", "sharding_constraint", "stage", "with_memory_space_constraint",
    "xla_metadata_value", "zeros_like", "output", "tangent", "with_tangent", "last_order", "stored",
]
_OTHERS = [
    "acos", "acosh", "acospi", "asin", "asinh", "asinpi", "atan2", "atan2pi", "atanh", "atanpi",
    "bessel_i0e", "bessel_i1e", "bitcast_convert_type", "cbrt", "clz", "cosh", "digamma", "div",
    "eq", "eq_to", "erf_inv", "exp", "exp2", "exp2m1", "expm1", "ge", "gt", "igamma",
    "igamma_grad_a", "igammac", "integer_pow", "is_finite", "le", "le_to", "lgamma", "log", "log1p",
    "log2", "log2p1", "lt", "lt_to", "mulhi", "ne", "nextafter", "polygamma", "population_count",
    "pow", "regularized_incomplete_beta", "rem", "rsqrt", "shift_left", "shift_right_arithmetic",
    "shift_right_logical", "sinh", "sqrt", "tan", "tanpi", "zeta", "from_edtype", "to_edtype",
    "philox2x32", "philox4x32", "threefry2x32", "threefry4x32", "random_clone", "random_fold_in",
    "random_gamma_grad", "random_seed", "random_unwrap", "random_wrap", "pbroadcast", "ppermute",
]
# fmt: on
ELEMENTWISE = [*TAME, *_OTHERS]


@rule(*ELEMENTWISE)
def _elementwise(node: Node) -> Iterable[Path]:
    shapes = {value.shape for value in node.outputs}
    return kept(node) if len(shapes) == 1 else ()


@rule("psum", "psum_invariant", "pmax", "pmin")
def _collective(node: Node) -> Iterable[Path]:
    return () if any(isinstance(axis, int) for axis in node.params["axes"]) else _elementwise(node)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort")
def _along_one_axis(node: Node) -> Iterable[Path]:
    return kept(node, but=[node.params.get("axis", node.params.get("dimension"))])


@rule("approx_top_k")
def _approximate_top(node: Node) -> Iterable[Path]:
    return kept(node, but=[node.params["reduction_dimension"] % len(node.inputs[0].shape)])


@rule("fft")
def _fft(node: Node) -> Iterable[Path]:
    rank = len(node.inputs[0].shape)
    return kept(node, but=range(rank - len(node.params["fft_lengths"]), rank))


@rule("random_split", "random_gamma")
def _keys(node: Node) -> Iterable[Path]:
    """Along an axis that the keys lack, each is split by the length of the whole."""
    keys = node.inputs[0].shape
    return (path for path in kept(node) if keys[path.dim : path.dim + 1] not in ((), (1,)))


# How many trailing axes of its first operand each works on. The others are a batch.
_LINEAR_ALGEBRA = {
    **dict.fromkeys(["cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "lu", "qr"], 2),
    **dict.fromkeys(["householder_product", "ormqr", "schur", "svd", "symmetric_product"], 2),
    **dict.fromkeys(["cholesky_update", "triangular_solve", "tridiagonal"], 2),
    **dict.fromkeys(["lu_pivots_to_permutation", "tridiagonal_solve"], 1),
}


@rule(*_LINEAR_ALGEBRA)
def _batch_of_matrices(node: Node) -> Iterable[Path]:
    batch = range(len(node.inputs[0].shape) - _LINEAR_ALGEBRA[node.name])
    return (path for path in kept(node) if path.dim in batch)
