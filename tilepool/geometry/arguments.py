"""Checks that turn what a user wrote into plain integers, or say how to repair it."""

import math
import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any, SupportsIndex

import jax
import numpy as np

type Ints = SupportsIndex | Sequence[SupportsIndex] | np.ndarray
type Pairs = SupportsIndex | Sequence[SupportsIndex | Sequence[SupportsIndex]] | np.ndarray


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


def _integer(name: str, whole: Any, value: Any, least: int | None) -> int:
    """Check `value`, which is the argument `whole` or one of its entries."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but it decides the result's shape.\n"
            f"Pass Python integers, or list {name} in jax.jit's static_argnames."
        )
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name}={whole!r} must hold whole numbers, but {value!r} is not an int.")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name}={whole!r} holds {number}. Use values of at least {least}.")
    return number


def integer(name: str, value: Any, least: int | None = 1) -> int:
    return _integer(name, value, value, least)


def integers(name: str, value: Any, least: int | None = 1) -> int | tuple[int, ...]:
    """An int, or a tuple of them, whichever was given."""
    if is_sequence(value):
        return tuple(_integer(name, value, entry, least) for entry in value)
    return integer(name, value, least)


def integers_or_pairs(name: str, value: Any, least: int | None) -> Any:
    """An int, or a tuple whose entries are `(low, high)`."""
    if not is_sequence(value):
        return integer(name, value, least)
    entries = [entry if is_sequence(entry) else (entry, entry) for entry in value]
    if any(len(entry) != 2 for entry in entries):
        raise ValueError(f"{name}={value!r} must give each axis an int or a (low, high) pair.")
    return tuple(tuple(_integer(name, value, end, least) for end in entry) for entry in entries)


def numbers(name: str, value: Any) -> Any:
    """An int or a float, or a tuple of them."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but it must be known in advance. Pass a Python number.")
    if is_sequence(value) and len(value):
        return tuple(numbers(name, entry) for entry in value)
    number = value.item() if isinstance(value, np.ndarray | np.generic | jax.Array) else value
    if isinstance(number, bool) or not isinstance(number, Real) or not math.isfinite(number):
        raise TypeError(f"{name}={value!r} must be a plain finite number, or one for each axis.")
    return number if isinstance(number, int) else float(number)


def positive_numbers(name: str, value: Any) -> Any:
    checked = numbers(name, value)
    if np.min(checked) <= 0:
        raise ValueError(f"{name}={checked} must be positive, as in {name}=0.5 or {name}=2.")
    return checked


def per_axis(name: str, value: Any, count: int) -> tuple[Any, ...]:
    """One entry per axis: a single value applies to them all."""
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise ValueError(
            f"{name}={value} has {len(value)} entries for {count} axes.\n"
            "Give one entry per axis, or a single number for all of them."
        )
    return value


def pairs_per_axis(name: str, value: Any, count: int) -> tuple[tuple[int, int], ...]:
    if isinstance(value, int):
        return ((value, value),) * count
    if len(value) != count:
        raise ValueError(
            f"{name} has {len(value)} entries for {count} axes: it reads as {value}.\n"
            f"Give one int or (low, high) pair per axis, as in {name}={[(1, 2)] * count}."
        )
    return tuple(value)


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    """The option that `value` spells, in any letter case."""
    for option in options:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, options))}.")


def checked_axes(name: str, axes: Any, shape: Sequence[Any]) -> tuple[int, ...]:
    """Distinct axes of an array, counted from the front, in the order given."""
    given = integers(name, axes, None)
    given = given if isinstance(given, tuple) else (given,)
    rank = len(shape)
    if not given or not all(-rank <= axis < rank for axis in given):
        raise ValueError(
            f"{name}={axes!r} does not fit an array of shape {tuple(shape)}.\n"
            f"Name at least one axis, each from {-rank} to {rank - 1}."
        )
    resolved = tuple(axis % rank for axis in given)
    if len(set(resolved)) < len(resolved):
        raise ValueError(
            f"{name}={axes!r} repeats an axis of shape {tuple(shape)}. Name each once."
        )
    return resolved


def lengths_and_axes(
    name: str, lengths: Any, axes: Any, shape: Sequence[Any], verb: str
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Pair each of `lengths` with an axis of an array, in the order given."""
    lengths = integers(name, lengths)
    rank = len(shape)
    if axes is not None:
        axes = checked_axes("axes", axes, shape)
    elif isinstance(lengths, int):
        raise ValueError(
            f"{name}={lengths} does not say which axes of an array of shape {tuple(shape)} to "
            f"{verb}.\nGive one length per axis, as in {name}=({lengths}, {lengths}), "
            f"or name the axes, as in axes=({min(1, max(rank - 1, 0))},)."
        )
    elif not 0 < len(lengths) <= rank:
        raise ValueError(
            f"{name}={lengths} has {len(lengths)} entries, but the array has shape "
            f"{tuple(shape)}.\nGive one length for each axis to {verb}."
        )
    else:
        stop = rank if len(lengths) == rank else rank - 1
        axes = tuple(range(stop - len(lengths), stop))
    for axis in axes:
        if not isinstance(shape[axis], int):
            raise TypeError(
                f"Axis {axis} of shape {tuple(shape)} has a symbolic length.\n"
                f"Give each axis to {verb} a fixed length; the others may be symbolic."
            )
    return per_axis(name, lengths, len(axes)), axes
