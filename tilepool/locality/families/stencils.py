"""Primitives in which each output reads a few neighbours: convolutions, pooling and resampling."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from fractions import Fraction

from jax import Array

from tilepool.geometry.link import Link, Table
from tilepool.geometry.windows import Windows
from tilepool.graph.nodes import Node
from tilepool.graph.pooling import Derivative
from tilepool.locality.rules import SAME, Path, Site, emitter, kept, rule


@rule("conv_general_dilated")
def _convolution(node: Node) -> Iterable[Path]:
    params = node.params
    image, kernel, out = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Path(0, image[0], out[0])
    for i, stride in enumerate(params["window_strides"]):
        extent = params["rhs_dilation"][i] * (node.inputs[1].shape[kernel[2 + i]] - 1) + 1
        link = Link.window(extent, stride, -params["padding"][i][0], params["lhs_dilation"][i])
        yield Path(0, image[2 + i], out[2 + i], link)


@rule("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
@rule("select_and_gather_add")
def _windows(node: Node) -> Iterable[Path]:
    params = node.params
    for dim, size in enumerate(params["window_dimensions"]):
        extent = params["window_dilation"][dim] * (size - 1) + 1
        start, spacing = -params["padding"][dim][0], params["base_dilation"][dim]
        link = Link.window(extent, params["window_strides"][dim], start, spacing)
        yield from (Path(i, dim, dim, link) for i, value in enumerate(node.inputs) if value.shape)


@rule("select_and_scatter_add")
def _gradient_of_windows(node: Node) -> Iterable[Path]:
    params = node.params
    axes = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    for dim, (size, stride, (low, _)) in enumerate(axes):
        forwards = Link.window(size, stride, -low)
        yield Path(0, dim, dim, _backwards(forwards))
        yield Path(1, dim, dim, _there_and_back(forwards))


def _backwards(link: Link) -> Link:
    """From an input of some windows to those that hold it."""
    return Link(1, link.down, link.down - 1 - link.high, -link.low)


def _there_and_back(link: Link) -> Link:
    """From an input of some windows to all that shares one with it."""
    return Link(1, 1, link.low - link.high, link.high - link.low)


@rule("pooling")
def _pooling(node: Node) -> Iterable[Path]:
    call, rank = node.params["call"], len(node.outputs[0].shape)
    pooled = {w.axis + rank: w for w in call.windows}
    short = {dim: w for dim, w in pooled.items() if w.stop - w.start < 2**31}
    yield from kept(node, but=pooled)
    for (dim, w), (i, per_window) in itertools.product(short.items(), enumerate(call.layout)):
        link = _link_of(w, call.mirrored)
        if call.derivative is not Derivative.PULLBACK:
            yield Path(i, dim, dim, SAME if per_window else link)
            continue
        # A window that a false border shifts or reflects must not reach what is needed.
        link = dataclasses.replace(link, low=link.low - w.shift, high=link.high + w.shift)
        yield Path(i, dim, dim, _backwards(link) if per_window else _there_and_back(link))


def _link_of(w: Windows, mirrored: bool) -> Link:
    link = w.link
    if mirrored:
        # At the far end, an even filter's reflection reaches one further back than it does.
        return dataclasses.replace(link, low=-(w.size // 2))
    if w.dilation > 1 and max(-w.start, w.stop - w.length) >= w.extent - w.dilation:
        # On an input shorter than the dilation, some windows would hold no element.
        return dataclasses.replace(link, low=link.low - w.dilation, high=link.high + w.dilation)
    return link


@rule("unpooling")
def _unpooling(node: Node) -> Iterable[Path]:
    rank = len(node.outputs[0].shape)
    return kept(node, but=[axis + rank for axis in node.params["call"].axes])


@rule("banded")
def _banded(node: Node) -> Iterable[Path]:
    band, shape = node.params["call"], node.inputs[0].shape
    dim = band.axis + len(shape)
    yield from kept(node, but=[dim])
    yield Path(0, dim, dim, Table(band.first, band.last, Fraction(shape[dim], len(band.first))))


@emitter("banded")
def _band_between_windows(site: Site) -> Sequence[Array]:
    band, (x,), (source,) = site.node.params["call"], site.arrays, site.operands
    dim = band.axis + x.ndim
    # Zero weights would not stop a NaN.
    a = source.axis_on(dim)
    x = source.masked(x, 0, [] if a is None else [a])
    return [band.between(x, source.coordinates(dim), site.result.coordinates(dim))]
