"""Keeps a GPU from copying a whole image into the layout that a convolution wants for its tiles."""

from typing import Any

from jax import Array

from tilepool.xla.internals import Layout, Primitive, lower_as, mlir, with_layout_constraint

_row_major_p = Primitive("tilepool_row_major")


def row_major(x: Array) -> Array:
    """`x`, which a GPU lays out as it does a program's arguments. No transform may follow."""
    return _row_major_p.bind(x)


def _constrained(x: Array) -> Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _lowered_for_a_gpu(context: mlir.LoweringRuleContext, x: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:  # It refuses the constraint.
        return [x]
    return mlir.lower_fun(_constrained, multiple_results=False)(context, x)


_row_major_p.def_abstract_eval(lambda x: x)
lower_as(_row_major_p, lambda x: x)
mlir.register_lowering(_row_major_p, _lowered_for_a_gpu, platform="gpu")
